"""Decides how many samples go through a net at once."""

import logging
import math

from caffe_repro.fast.world import World
from caffe_repro.net.memory import FLOAT_BYTES, format_bytes, too_large
from caffe_repro.net.plan import Plan
from caffe_repro.net.splitting import activation_bytes, inseparable_layer

log = logging.getLogger(__name__)

_COMFORTABLE_SHARE = {"cuda": 0.85, "cpu": 0.6}
_MOST_USEFUL_ON_A_CPU = 2 * 2**30  # bytes of activations; leaves the rest of the machine its memory


class MemoryBudget:
    def __init__(self, train: Plan, accumulators: int, world: World, limit: int | None, reduced_precision: bool):
        on_gpu = world.device.type == "cuda"
        self._reduced_precision = reduced_precision
        self._total = limit or world.usable_memory()
        # Weights and history, a snapshot's copy of both, and two sets of gradients while pieces add up.
        self._fixed = train.param_count * FLOAT_BYTES * (2 * (1 + accumulators) + 2)
        if self._fixed > self._total:
            needed, available = format_bytes(self._fixed), format_bytes(self._total)
            raise too_large(train, f"training them needs {needed}, and {available} of memory can be used")
        self._for_activations = self._total * _COMFORTABLE_SHARE["cuda" if on_gpu else "cpu"] - self._fixed
        if not on_gpu:
            self._for_activations = min(self._for_activations, _MOST_USEFUL_ON_A_CPU)

    def piece_size(self, plan: Plan, planned_batch: int, batch: int, training: bool) -> int:
        """`planned_batch` is the batch in the plan's shapes; `batch` is this process's share."""
        per_sample = activation_bytes(plan, training, self._reduced_precision) / planned_batch
        comfortable = max(1, math.floor(self._for_activations / per_sample))
        blocker = inseparable_layer(plan)
        size = batch if blocker else min(batch, comfortable)
        possible = math.floor((self._total - self._fixed) / per_sample)
        if size > possible:
            shortage = (
                f"a batch of {size} needs about {format_bytes(self._fixed + size * per_sample)}, "
                f"and {format_bytes(self._total)} of memory can be used"
            )
            if blocker and possible >= 1:
                raise blocker.layer.error(
                    f"{shortage}; because of this layer, running it in pieces would change the result",
                    hint=f"a batch of {possible} would fit (--batch-size {possible})",
                )
            raise too_large(plan, shortage)
        if size < batch and training:
            pieces = math.ceil(batch / size)
            log.info("To save memory each batch of %d runs in %d pieces; the update is the same", batch, pieces)
        return size
