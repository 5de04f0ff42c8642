"""CUDA graphs: a function's kernels are recorded once, and from then on launched by one call."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from caffe_repro.fast import opt_in
from caffe_repro.layers.sources import Source
from caffe_repro.net.plan import Plan

Result = TypeVar("Result")

_CALLS_BEFORE_RECORDING = 3  # in which cuDNN tunes and Triton compiles

# These neither wait for the device nor keep anything on the host from one pass to the next.
_RECORDABLE = {
    *("Convolution", "InnerProduct", "ReLU", "TanH", "Pooling", "LRN", "Dropout", "BatchNorm", "Scale", "Bias"),
    *("Concat", "Eltwise", "Flatten", "Softmax", "SoftmaxWithLoss", "Accuracy"),
}


def is_wanted(plan: Plan, device: torch.device) -> bool:
    is_recordable = all(isinstance(p.layer, Source) or p.node.type in _RECORDABLE for p in plan.layers)
    return opt_in.wants_cuda_graphs() and device.type == "cuda" and is_recordable


def record(function: Callable[[], Result]) -> tuple[Callable[[], None], Result]:
    """How to replay the function, and its result, which only a replay fills in."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # the snapshot thread goes on using the device
        result = function()
    return graph.replay, result


class Replayed(Generic[Result]):
    """Stands in for a function of nested tensors. A result lasts only until the next call."""

    def __init__(self, function: Callable[[Any], Result]):
        self._function = function
        self._form: object = None
        self._calls = 0
        self._recording: tuple[list[Any], Callable[[], None], Result] | None = None

    def __call__(self, argument: Any) -> Result:
        leaves, structure = pytree.tree_flatten(argument)
        form = structure, [(x.shape, x.stride(), x.dtype) if isinstance(x, Tensor) else x for x in leaves]
        if form != self._form:
            self._form, self._calls, self._recording = form, 0, None
        self._calls += 1
        if self._calls <= _CALLS_BEFORE_RECORDING:
            return self._function(argument)
        if self._recording is None:
            own = [leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
            self._recording = (own, *record(lambda: self._function(pytree.tree_unflatten(own, structure))))
        slots, replay, result = self._recording
        for slot, leaf in zip(slots, leaves, strict=True):
            if isinstance(leaf, Tensor):
                slot.copy_(leaf)
        replay()
        return result
