"""How much memory there is, so that what cannot fit is refused before it is allocated."""

import math
from functools import cache
from pathlib import Path

import psutil

from caffe_repro.errors import CaffeReproError
from caffe_repro.net.plan import Plan
from caffe_repro.proto.schema import format_shape

FLOAT_BYTES = 4

_GRAIN = 2**28
_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


@cache
def host_memory() -> int:
    """The most that this process may use. It does not vary from run to run, as free memory would."""
    limits = [psutil.virtual_memory().total]
    limits += [
        int(text) for file in _CONTAINER_LIMITS if file.exists() and (text := file.read_text().strip()).isdigit()
    ]
    process = psutil.Process()
    if hasattr(process, "rlimit") and (address_space := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:
        # Torch's libraries alone map gigabytes. Rounded, so that a resumed run splits its batches alike.
        mapped = math.ceil(process.memory_info().vms / _GRAIN) * _GRAIN
        limits.append(max(address_space - mapped, _GRAIN))
    return min(limits)


def format_bytes(count: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if count >= size:
            return f"{count / size:,.1f} {unit}"
    return f"{count / 1e3:.1f} kB"


def check_params_fit(plan: Plan) -> None:
    needed, available = plan.param_count * FLOAT_BYTES, host_memory()
    if needed > available:
        raise too_large(plan, f"only {format_bytes(available)} of memory can be used")


def too_large(plan: Plan, shortage: str) -> CaffeReproError:
    """Points at the largest parameter, which is where a slip of the keyboard shows."""
    if not plan.params:
        return plan.graph.origin.error(shortage)
    largest = max(plan.params, key=lambda param: math.prod(param.shape))
    return largest.owner.origin.error(
        f"its {largest.spec.name} of shape {format_shape(largest.shape)} brings the net's weights to "
        f"{format_bytes(plan.param_count * FLOAT_BYTES)}; {shortage}",
        hint="check num_output here and in the layer before",
    )
