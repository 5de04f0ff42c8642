"""Pooling, whose output size rounds up."""

from dataclasses import dataclass

from caffe_repro.layers.base import Layer, Window
from caffe_repro.layers.lazy import F, Tensor, torch
from caffe_repro.layers.registry import register
from caffe_repro.proto.schema import Shape, enum_name, format_shape

FLT_MAX = 3.4028234663852886e38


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
        if self.torch_agrees():
            return F.max_pool2d(bottom, self.kernel, self.stride, self.pad, ceil_mode=self.round_up)
        return F.max_pool2d(self.padded(bottom, -FLT_MAX), self.kernel, self.stride)

    def average(self, bottom: Tensor) -> Tensor:
        """Padding counts in the divisor; the overhang beyond it does not."""
        if self.torch_agrees():
            return F.avg_pool2d(bottom, self.kernel, self.stride, self.pad, ceil_mode=self.round_up)
        sums = F.avg_pool2d(self.padded(bottom, 0), self.kernel, self.stride, divisor_override=1)
        rows, columns = (
            (side + 2 * pad - stride * torch.arange(count, device=bottom.device)).clamp(max=kernel)
            for side, count, kernel, stride, pad in zip(
                bottom.shape[2:], sums.shape[2:], self.kernel, self.stride, self.pad, strict=True
            )
        )
        return sums / (rows[:, None] * columns)


@register("Pooling", options="pooling_param")
class Pooling(Layer):
    arithmetic = "any"

    def geometry(self, bottom: Shape) -> PoolGeometry:
        stride, pad = self._pair("stride", "stride"), self._pair("pad", "pad")
        kernel = self._pair("kernel_size", "kernel")
        if self.options.global_pooling:
            if any(kernel) or any(pad) or stride != (1, 1):
                raise self.error("global_pooling takes no kernel size, pad or stride", "global_pooling")
            kernel = bottom[2:]
        if not (all(kernel) and all(stride)):
            raise self.error("kernel_size or stride is missing or 0", "kernel_size", hint="set it in pooling_param")
        if any(p >= k for p, k in zip(pad, kernel, strict=True)):
            raise self.error("pad must be smaller than the kernel", "pad")
        return PoolGeometry(kernel, stride, pad, enum_name(self.options, "round_mode") == "CEIL")

    def _pair(self, field: str, stem: str) -> Shape:
        given = [self.options.HasField(name) for name in (f"{stem}_h", f"{stem}_w")]
        if not any(given):
            return (getattr(self.options, field),) * 2
        if not all(given) or self.options.HasField(field):
            raise self.error(f"give either {field}, or both {stem}_h and {stem}_w", f"{stem}_h")
        return getattr(self.options, f"{stem}_h"), getattr(self.options, f"{stem}_w")

    def top_shapes(self, bottom: Shape) -> list[Shape]:
        self.require_4d(bottom)
        if enum_name(self.options, "pool") == "STOCHASTIC":
            raise self.error("stochastic pooling is not supported", "pool")
        geometry = self.geometry(bottom)
        sides = geometry.output_sides(bottom[2:])
        if min(sides) < 1:
            raise self.error(
                f"a {format_shape(geometry.kernel)} window does not fit in bottom {self.describe_bottom(0, bottom)}",
                "kernel_size",
            )
        return [(*bottom[:2], *sides)]

    def forward(self, bottom: Tensor) -> list[Tensor]:
        geometry = self.geometry(tuple(bottom.shape))
        return [geometry.maximum(bottom) if enum_name(self.options, "pool") == "MAX" else geometry.average(bottom)]

    def windows(self, bottom: Shape) -> tuple[Window, ...] | None:
        geometry = self.geometry(bottom)
        return tuple(map(Window, geometry.kernel, geometry.stride))

    def is_batch_separable(self, bottom: Shape) -> bool:
        return True
