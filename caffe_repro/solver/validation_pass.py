"""Scores a test net that shares the train net's weights."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from caffe_repro.fast.world import World
from caffe_repro.net.module import Net
from caffe_repro.net.plan import Plan
from caffe_repro.net.splitting import inseparable_layer
from caffe_repro.proto.schema import format_shape
from caffe_repro.solver.budget import MemoryBudget
from caffe_repro.solver.streams import Piece, Streams, label_reader, pieces_of
from caffe_repro.solver.training_pass import Outputs, merged

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Scores:
    loss: float
    outputs: dict[str, list[float]]  # each element's mean over the batches
    samples: int
    chance: float  # the share of the commonest label


def shared_params(train: Net, test: Plan) -> dict[int, nn.Parameter]:
    """Caffe's test nets take the train net's blobs by layer name."""
    shared: dict[int, nn.Parameter] = {}
    trained = train.params
    for planned in test.layers:
        if planned.params and (tensors := trained.get(planned.node.name)):
            here, there = [test.params[i].shape for i in planned.params], [tuple(t.shape) for t in tensors]
            if here != there:
                raise planned.layer.error(
                    f"its blobs are {', '.join(map(format_shape, here))} in the test net, "
                    f"but {', '.join(map(format_shape, there))} in the train net"
                )
            shared.update(zip(planned.params, tensors, strict=True))
    return shared


class ValidationPass:
    def __init__(
        self,
        net: Net,
        streams: Streams,
        batches: int | None,
        world: World,
        budget: MemoryBudget,
        remedy: str = "'#@ test_each_epoch: true' in the solver, or caffe-repro evaluate,",
    ):
        """With `batches` of None, every record is scored exactly once. `remedy` says how to ask for that."""
        self.net, self.streams, self._world = net, streams, world
        self._batches, self._separable = batches, inseparable_layer(net.plan) is None
        self._piece_size = self._samples = 1
        self._labels: tuple[str, int] | None = None  # the blob, and the number of classes
        if not streams.sources:
            return
        source, records = streams.sources[0], len(streams.feeds[0])
        self._piece_size = budget.piece_size(net.plan, source.batch_size, source.batch_size, training=False)
        self._samples = batches * source.batch_size if batches else records
        if judge := label_reader(net.plan, source):
            self._labels = source.node.tops[1].name, judge.classes(net.plan.shapes[judge.node.bottoms[0]])
        if self._samples % records:
            rounds, rest = divmod(self._samples, records)
            fault = f"{rest} are counted {'twice' if rounds == 1 else 'once more than the others'}"
            log.warning(
                "each test scores %d x %d samples of %d records, so %s; %s scores each record exactly once",
                *(batches, source.batch_size, records),
                fault if rounds else f"{records - rest} are left out",
                remedy,
            )

    @torch.no_grad()
    def run(
        self, is_cancelled: Callable[[], bool] = bool, on_batch: Callable[[Outputs], None] | None = None
    ) -> Scores | None:
        """None if it was cancelled, in which case it has changed nothing."""
        plan, device = self.net.plan, self._world.device
        self._world.copy_from_leader(
            [t for p, t in zip(plan.params, self.net.param_list, strict=True) if p.spec.is_statistic]
        )
        loss = torch.zeros((), dtype=torch.float64, device=device)
        label_counts = torch.zeros(self._labels[1] if self._labels else 1, dtype=torch.float64, device=device)
        sums: dict[str, Tensor] = {}
        results: list[tuple[float, Outputs]] = []
        cancelled = False
        for piece, inputs in self.streams.read(self._pieces()):
            if cancelled := is_cancelled():
                break
            piece_loss, outputs = self.net.loss_and_outputs(inputs)
            loss += piece_loss.double() * piece.weight
            if self._labels:
                labels = inputs[self._labels[0]].flatten().long().clamp(0, len(label_counts) - 1)
                label_counts.index_add_(0, labels, label_counts.new_ones(len(labels)))
            results.append((piece.weight, outputs))
            if piece.ends_pass:
                batch, weight = merged(results), sum(weight for weight, _ in results)
                for name, output in batch.items():
                    if self._batches or not output.ndim:  # per-sample outputs have no mean over unequal batches
                        sums[name] = sums.get(name, 0) + output.double().flatten() * weight
                if on_batch:
                    on_batch(batch)
                results = []

        parts = self._world.gathered((cancelled, loss.cpu(), label_counts.cpu(), {n: s.cpu() for n, s in sums.items()}))
        all_cancelled, losses, counts, all_sums = zip(*parts, strict=True)
        if any(all_cancelled):
            return None
        if self._batches:  # as in Caffe, the next test goes on from here
            self.streams.advance(self._batches * source.batch_size for source in self.streams.sources)
        means = {name: torch.stack([part[name] for part in all_sums if part]).sum(0).tolist() for name in all_sums[0]}
        total_counts = torch.stack(counts).sum(0)
        return Scores(
            float(sum(losses)), means, self._samples, float(total_counts.max() / total_counts.sum().clamp(min=1))
        )

    def _pieces(self) -> Iterator[Piece]:
        """Processes take batches in turn, unless the net carries state from one batch to the next."""
        sources, world = self.streams.sources, self._world
        batches = self._batches or (-(-self._samples // sources[0].batch_size) if sources else 1)
        mine = range(world.rank, batches, world.size) if self._separable else range(batches if world.is_leader else 0)
        for index in mine:
            if not sources:
                yield Piece([], 1 / batches)
                continue
            shares = [
                range(start + index * source.batch_size, start + (index + 1) * source.batch_size)
                for start, source in zip(self.streams.positions, sources, strict=True)
            ]
            if not self._batches:
                shares = [share[: self._samples - index * sources[0].batch_size] for share in shares]
            yield from pieces_of(shares, self._piece_size, 1 / self._samples)
