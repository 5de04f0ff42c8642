"""A traced net: a straight line of torch calls."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from caffe_repro.graph.ir import Node, Value

# For each axis of an input: its size, or the name of a size that the caller chooses.
Pattern = tuple[int | str, ...]


class Variable:
    """A tensor that depends on the net's inputs."""


@dataclass(frozen=True, eq=False)
class Constant:
    """A layer's blob, or a tensor that follows from blobs and options alone."""

    tensor: Tensor
    name: str
    is_blob: bool = False  # or computed from one
    learns: bool = False


Operand = Variable | Constant


@dataclass(frozen=True)
class Size:
    """A number that follows a variable's shape: scale * (the product of these axes) + offset."""

    of: Variable
    axes: tuple[int, ...]
    scale: int
    offset: int


@dataclass(frozen=True)
class DeviceOf:
    of: Variable


@dataclass(frozen=True, eq=False)
class Call:
    """The arguments hold the classes above in place of tensors, sizes and devices."""

    node: Node
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: tuple[Variable, ...]
    returns_sequence: bool
    first_rank: int  # the number of axes of its first tensor

    def reads(self) -> Iterator[Variable]:
        return variables_in((self.args, self.kwargs))


@dataclass(frozen=True)
class Trace:
    inputs: dict[str, Variable]
    patterns: dict[str, Pattern]
    calls: tuple[Call, ...]
    values: dict[Value, Operand]  # a layer that only hands its bottom on gives two values one operand
    outputs: dict[str, Operand]
    stateful: tuple[Node, ...]  # layers that in Caffe carry something from one forward pass to the next

    def computing(self, outputs: dict[str, Operand]) -> "Trace":
        """With these outputs, and only the calls that they need."""
        needed, calls = set(outputs.values()), []
        for call in reversed(self.calls):
            if not needed.isdisjoint(call.results):
                needed.update(call.reads())
                calls.append(call)
        return replace(self, calls=tuple(reversed(calls)), outputs=outputs)


def map_leaves(change: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: map_leaves(change, value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return (list if isinstance(tree, list) else tuple)(map_leaves(change, item) for item in tree)
    if isinstance(tree, slice):
        return slice(*map_leaves(change, (tree.start, tree.stop, tree.step)))
    return change(tree)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, tree)
    return found


def variables_in(tree: Any) -> Iterator[Variable]:
    for leaf in leaves(tree):
        if isinstance(leaf, Variable | Size | DeviceOf):
            yield leaf if isinstance(leaf, Variable) else leaf.of
