"""The one definition of a layer type: its shapes, its blobs and its forward pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

from caffe_repro.errors import CaffeReproError, counted
from caffe_repro.graph.ir import Node
from caffe_repro.layers.lazy import Tensor
from caffe_repro.layers.own_options import read_stowed
from caffe_repro.proto.schema import Message, Shape, format_shape

# How a layer meets reduced precision. "matrix" layers do their products in it,
# "any" layers take whatever they are given, and "full" layers always get float32.
Arithmetic = Literal["matrix", "any", "full"]


@dataclass(frozen=True)
class BlobSpec:
    """One of a layer's stored arrays, in Caffe's order and layout. The net owns the array itself."""

    name: str  # the keyword under which `forward` receives it
    shape: Shape
    filler: Message | None = None  # None gives zeros
    is_statistic: bool = False  # written by `forward`, never by the solver


class Window(NamedTuple):
    """What one output position sees along one spatial axis."""

    extent: int
    stride: int


class Layer:
    """Methods take one positional argument per bottom. Autograd supplies the backward pass."""

    # Set by @register.
    options_field: ClassVar[str | None] = None
    own_options: ClassVar[type | None] = None  # a message class, if the schema has none for the layer
    bottom_counts: ClassVar[range]
    top_counts: ClassVar[range]

    arithmetic: Arithmetic = "full"
    default_loss_weight: ClassVar[float] = 0.0  # of the first top

    def __init__(self, node: Node):
        self.node = node
        self.options: Message = self._read_options()
        self.training = node.phase == "TRAIN"

    def _read_options(self) -> Message:
        if self.options_field and self.own_options:
            return read_stowed(self.node, self.options_field, self.own_options)
        return getattr(self.node.definition, self.options_field) if self.options_field else None

    def top_shapes(self, *bottoms: Any, **unused: Any) -> list[Shape]:
        """Also checks the options against the bottoms. Runs again whenever an input changes shape."""
        return [bottoms[0]]

    def blob_specs(self, *bottoms: Any, **unused: Any) -> list[BlobSpec]:
        return []

    def forward(self, *bottoms: Any, **blobs: Any) -> list[Tensor]:
        """Takes the bottoms, then the blobs by name. Never changes a bottom."""
        raise NotImplementedError

    def multiply_accumulates(self, *bottoms: Any, **unused: Any) -> int:
        """Of weights with inputs, for the whole batch."""
        return 0

    def windows(self, *bottoms: Any, **unused: Any) -> tuple[Window, ...] | None:
        """Per spatial axis; () for a layer that works position by position, None if the idea does not apply."""
        return None

    def is_batch_separable(self, *bottoms: Any, **unused: Any) -> bool:
        """Whether a batch may be run in pieces: each top is per sample, or is a plain mean over samples."""
        return False

    @property
    def is_random(self) -> bool:
        """Whether the tops are drawn by chance, so that no two implementations give the same ones."""
        return False

    @property
    def breaks_in_place(self) -> bool:
        """Whether Caffe, told to write the top over the bottom, destroys values before it has read them."""
        return False

    @property
    def shares_memory(self) -> bool:
        """Whether in Caffe the tops are views of the bottom."""
        return False

    def relies_on_top(self, *bottoms: Any, **unused: Any) -> bool:
        """Whether in Caffe the next pass expects the tops' memory to be as this layer left it."""
        return False

    def reset(self) -> None:
        """Forgets whatever one forward pass hands on to the next, other than the blobs."""

    def error(self, problem: str, field: str | None = None, hint: str | None = None) -> CaffeReproError:
        """Points at `field` of the layer's options, where it is written."""
        origin = self.node.origin
        if field and self.options_field:
            origin = origin.at(self.options_field).at(field)
        return origin.error(problem, hint)

    def describe_bottom(self, index: int, shape: Shape) -> str:
        return f'"{self.node.bottoms[index].name}" ({format_shape(shape)})'

    def resolve_axis(self, axis: int, shape: Shape, field: str = "axis") -> int:
        if not -len(shape) <= axis < len(shape):
            raise self.error(f"{field} {axis} does not exist in a bottom of shape {format_shape(shape)}", field)
        return axis % len(shape)

    def require_positive(self, field: str) -> int:
        if getattr(self.options, field) <= 0:
            raise self.error(f"{field} is missing or 0", field, hint=f"set it in {self.options_field}")
        return getattr(self.options, field)

    def for_each_top(self, field: str) -> list[Any]:
        """The values of a repeated field that is given once for all tops, or once for each."""
        values, tops = list(getattr(self.options, field)), len(self.node.tops)
        if len(values) not in (1, tops):
            raise self.error(
                f"it has {counted(len(values), f'{field} value')} for {counted(tops, 'top')}",
                field,
                "give one, or one per top",
            )
        return values if len(values) == tops else values * tops

    def require_4d(self, bottom: Shape) -> None:
        if len(bottom) != 4:
            raise self.error(f"bottom {self.describe_bottom(0, bottom)} must have 4 axes")

    def require_axes(self, bottom: Shape, least: int) -> None:
        if len(bottom) < least:
            raise self.error(f"bottom {self.describe_bottom(0, bottom)} must have {least} or more axes")

    def require_shape(self, index: int, bottom: Shape, expected: Shape) -> None:
        if bottom != expected:
            raise self.error(f"bottom {self.describe_bottom(index, bottom)} must have shape {format_shape(expected)}")

    def mismatch(self, bottoms: tuple[Shape, ...], index: int, demand: str) -> CaffeReproError:
        """For a bottom that does not go with the first."""
        first, other = self.describe_bottom(0, bottoms[0]), self.describe_bottom(index, bottoms[index])
        return self.error(f"bottoms {first} and {other} must {demand}")

    @contextmanager
    def explaining_range(self, indices: Tensor, count: int, what: str, among: str) -> Iterator[None]:
        """Torch checks indices as it uses them. A check of our own would stall a GPU, and could not be traced."""
        try:
            yield
        except (IndexError, RuntimeError):
            if (wrong := indices[(indices < 0) | (indices >= count)]).numel():
                raise self.error(f"{what} {wrong[0]} is outside the {among}, 0 to {count - 1}") from None
            raise


class Pointwise(Layer):
    """Each output element depends on the same element of the bottom."""

    def windows(self, *bottoms: Shape) -> tuple[Window, ...] | None:
        return ()

    def is_batch_separable(self, *bottoms: Shape) -> bool:
        return bool(bottoms[0])  # a function of a mean is not the mean of that function


def with_gradient_of(value: Tensor, surrogate: Tensor) -> Tensor:
    """For the places where Caffe's backward pass is not the derivative of its forward pass."""
    return value.detach() + (surrogate - surrogate.detach()) if surrogate.requires_grad else value
