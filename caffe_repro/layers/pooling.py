"""Pooling, whose output size rounds up."""

import math
from dataclasses import dataclass
from functools import cached_property

from caffe_repro.graph.ir import Node
from caffe_repro.layers.base import Arithmetic, Layer, Window
from caffe_repro.layers.lazy import F, Tensor, torch
from caffe_repro.layers.registry import register
from caffe_repro.proto.schema import Shape, enum_name, format_shape


@dataclass(frozen=True)
class PoolGeometry:
    kernel: Shape
    stride: Shape
    pad: Shape
    round_up: bool = True

    def output_sides(self, sides: Shape) -> Shape:
        outputs = []
        for side, kernel, stride, pad in zip(sides, self.kernel, self.stride, self.pad, strict=True):
            span = side + 2 * pad - kernel
            count = (-(-span // stride) if self.round_up else span // stride) + 1
            # Only with padding on some axis does Caffe drop a last window that starts outside the image.
            outputs.append(count - 1 if any(self.pad) and (count - 1) * stride >= side + pad else count)
        return tuple(outputs)

    @cached_property
    def torch_agrees(self) -> bool:
        """Torch allows less padding, and always drops a window that starts outside the image."""
        sizes = zip(self.kernel, self.stride, self.pad, strict=True)
        return all(2 * pad <= kernel and stride <= kernel for kernel, stride, pad in sizes)

    def padded(self, bottom: Tensor, value: float) -> Tensor:
        """Exactly what the windows cover, so that pooling needs no padding or rounding of its own."""
        sides = tuple(bottom.shape[2:])
        sizes = zip(sides, self.output_sides(sides), self.kernel, self.stride, self.pad, strict=True)
        rows, columns = (
            (pad, (count - 1) * stride + kernel - side - pad) for side, count, kernel, stride, pad in sizes
        )
        return F.pad(bottom, (*columns, *rows), value=value)

    def maximum(self, bottom: Tensor) -> Tensor:
        if self.torch_agrees:
            return F.max_pool2d(bottom, self.kernel, self.stride, self.pad, ceil_mode=self.round_up)
        return F.max_pool2d(self.padded(bottom, torch.finfo(bottom.dtype).min), self.kernel, self.stride)

    def maximum_and_mask(self, bottom: Tensor) -> list[Tensor]:
        """The mask holds each maximum's place in its plane, or -1 for a window outside the image."""
        if self.torch_agrees:
            top, places = F.max_pool2d(
                bottom, self.kernel, self.stride, self.pad, ceil_mode=self.round_up, return_indices=True
            )
        else:
            padded = self.padded(bottom, torch.finfo(bottom.dtype).min)
            top, places = F.max_pool2d(padded, self.kernel, self.stride, return_indices=True)
            rows, columns = places // padded.shape[3] - self.pad[0], places % padded.shape[3] - self.pad[1]
            places = torch.where(top == torch.finfo(bottom.dtype).min, -1, rows * bottom.shape[3] + columns)
        return [top, places.to(bottom.dtype)]

    def stochastic(self, bottom: Tensor, training: bool) -> Tensor:
        """Picks a value with a chance in proportion to it or, when testing, takes the mean under those chances."""
        windows = self.padded(bottom, 0)
        for axis, (kernel, stride) in enumerate(zip(self.kernel, self.stride, strict=True), start=2):
            windows = windows.unfold(axis, kernel, stride)
        windows = windows.flatten(4)
        totals = windows.sum(4)
        if not training:
            return torch.where(totals > 0, windows.square().sum(4) / torch.where(totals > 0, totals, 1), 0)
        reached = windows.cumsum(4)
        thresholds = torch.rand_like(totals).unsqueeze(4) * reached[..., -1:]
        return windows.gather(4, (reached >= thresholds).byte().argmax(4, keepdim=True)).squeeze(4)

    def average(self, bottom: Tensor) -> Tensor:
        """Padding counts in the divisor; the overhang beyond it does not."""
        if self.torch_agrees:
            return F.avg_pool2d(bottom, self.kernel, self.stride, self.pad, ceil_mode=self.round_up)
        sums = F.avg_pool2d(self.padded(bottom, 0), self.kernel, self.stride, divisor_override=1)
        rows, columns = (
            (side + 2 * pad - stride * torch.arange(count, device=bottom.device)).clamp(max=kernel)
            for side, count, kernel, stride, pad in zip(
                bottom.shape[2:], sums.shape[2:], self.kernel, self.stride, self.pad, strict=True
            )
        )
        return sums / (rows[:, None] * columns)


class _Pooler(Layer):
    arithmetic: Arithmetic = "any"
    breaks_in_place = True

    def pooled(self, geometry: PoolGeometry, bottom: Tensor) -> Tensor:
        if self.method == "STOCHASTIC":
            return geometry.stochastic(bottom, self.training)
        return geometry.maximum(bottom) if self.method == "MAX" else geometry.average(bottom)

    def pooled_sides(self, geometry: PoolGeometry, bottom: Shape, field: str) -> Shape:
        if self.method == "STOCHASTIC" and any(geometry.pad):
            raise self.error("stochastic pooling cannot be padded", field)
        sides = geometry.output_sides(bottom[2:])
        if min(sides) < 1:
            window = format_shape(geometry.kernel)
            raise self.error(f"a {window} window does not fit in bottom {self.describe_bottom(0, bottom)}", field)
        return sides

    def is_batch_separable(self, bottom: Shape) -> bool:
        return True

    @property
    def is_random(self) -> bool:
        return self.training and self.method == "STOCHASTIC"

    @cached_property
    def method(self) -> str:
        return enum_name(self.options, "pool")


@register("Pooling", options="pooling_param", tops=range(1, 3))
class Pooling(_Pooler):
    """With MAX, a second top holds where each maximum was."""

    def __init__(self, node: Node):
        super().__init__(node)
        if len(node.tops) == 2:
            self.arithmetic = "full"  # bf16 cannot hold the mask's indices

    def geometry(self, bottom: Shape) -> PoolGeometry:
        return self._read_geometry(bottom[2:]) if self.options.global_pooling else self._local_geometry

    @cached_property
    def _local_geometry(self) -> PoolGeometry:
        return self._read_geometry(())

    def _read_geometry(self, sides: Shape) -> PoolGeometry:
        stride, pad = self._pair("stride", "stride"), self._pair("pad", "pad")
        kernel = self._pair("kernel_size", "kernel")
        if self.options.global_pooling:
            if any(kernel) or any(pad) or stride != (1, 1):
                raise self.error("global_pooling takes no kernel size, pad or stride", "global_pooling")
            kernel = sides
        if not (all(kernel) and all(stride)):
            raise self.error("kernel_size or stride is missing or 0", "kernel_size", hint="set it in pooling_param")
        if any(p >= k for p, k in zip(pad, kernel, strict=True)):
            raise self.error("pad must be smaller than the kernel", "pad")
        return PoolGeometry(kernel, stride, pad, self._rounds_up)

    @property
    def _rounds_up(self) -> bool:
        """ceil_mode is the forks' spelling of master's round_mode."""
        rounds_up = enum_name(self.options, "round_mode") == "CEIL"
        if not self.options.HasField("ceil_mode"):
            return rounds_up
        if self.options.HasField("round_mode") and self.options.ceil_mode != rounds_up:
            raise self.error("ceil_mode and round_mode disagree", "ceil_mode", hint="keep one")
        return self.options.ceil_mode

    def _pair(self, field: str, stem: str) -> Shape:
        given = [self.options.HasField(name) for name in (f"{stem}_h", f"{stem}_w")]
        if not any(given):
            return (getattr(self.options, field),) * 2
        if not all(given) or self.options.HasField(field):
            raise self.error(f"give either {field}, or both {stem}_h and {stem}_w", f"{stem}_h")
        return getattr(self.options, f"{stem}_h"), getattr(self.options, f"{stem}_w")

    def top_shapes(self, bottom: Shape) -> list[Shape]:
        self.require_4d(bottom)
        if len(self.node.tops) == 2 and self.method != "MAX":
            raise self.error("only MAX pooling has a second top", "pool")
        return [(*bottom[:2], *self.pooled_sides(self.geometry(bottom), bottom, "kernel_size"))] * len(self.node.tops)

    def forward(self, bottom: Tensor) -> list[Tensor]:
        if self.options.global_pooling and self.method == "AVE":
            return [bottom.mean((2, 3), keepdim=True)]
        geometry = self.geometry(tuple(bottom.shape))
        return geometry.maximum_and_mask(bottom) if len(self.node.tops) == 2 else [self.pooled(geometry, bottom)]

    def windows(self, bottom: Shape) -> tuple[Window, ...] | None:
        geometry = self.geometry(bottom)
        return tuple(map(Window, geometry.kernel, geometry.stride))


@register("SPP", options="spp_param")
class SPP(_Pooler):
    """Pools into 1, 4, 16... bins. They are equal windows over a padded image, not torch's adaptive ones."""

    def top_shapes(self, bottom: Shape) -> list[Shape]:
        self.require_4d(bottom)
        sides = [self.pooled_sides(level, bottom, "pyramid_height") for level in self._levels(bottom)]
        return [(*bottom[:2], 1, 1) if len(sides) == 1 else (bottom[0], bottom[1] * sum(map(math.prod, sides)))]

    def forward(self, bottom: Tensor) -> list[Tensor]:
        tops = [self.pooled(level, bottom) for level in self._levels(tuple(bottom.shape))]
        return tops if len(tops) == 1 else [torch.cat([top.flatten(1) for top in tops], 1)]

    def windows(self, bottom: Shape) -> tuple[Window, ...] | None:
        return tuple(Window(side, 1) for side in bottom[2:])

    def _levels(self, bottom: Shape) -> list[PoolGeometry]:
        levels = []
        for level in range(self.require_positive("pyramid_height")):
            bins = 2**level
            kernel = tuple(-(-side // bins) for side in bottom[2:])
            pad = tuple((k * bins - side + 1) // 2 for k, side in zip(kernel, bottom[2:], strict=True))
            if any(p >= k for p, k in zip(pad, kernel, strict=True)):
                problem = f"bottom {self.describe_bottom(0, bottom)} cannot be cut into {bins}x{bins} bins"
                raise self.error(problem, "pyramid_height")
            levels.append(PoolGeometry(kernel, kernel, pad))
        return levels
