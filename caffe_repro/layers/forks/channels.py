"""Small layers that rearrange or rescale a blob: Permute, ShuffleChannel, Normalize and Axpy."""

from caffe_repro.layers.base import BlobSpec, Layer, Pointwise
from caffe_repro.layers.lazy import Tensor, torch
from caffe_repro.layers.registry import register
from caffe_repro.proto import schema
from caffe_repro.proto.schema import Shape


@register("Permute", options="permute_param")
class Permute(Layer):
    arithmetic = "any"

    def top_shapes(self, bottom: Shape) -> list[Shape]:
        order = self._order(len(bottom))
        if len(order) != len(bottom):
            raise self.error(f"order must name different axes of bottom {self.describe_bottom(0, bottom)}", "order")
        return [tuple(bottom[axis] for axis in order)]

    def forward(self, bottom: Tensor) -> list[Tensor]:
        return [bottom.permute(*self._order(bottom.ndim))]

    def is_batch_separable(self, bottom: Shape) -> bool:
        return self._order(len(bottom))[:1] == [0]

    def _order(self, axes: int) -> list[int]:
        return [*self.options.order, *(axis for axis in range(axes) if axis not in self.options.order)]


@register("ShuffleChannel", options="shuffle_channel_param")
class ShuffleChannel(Pointwise):
    """Deals the channels out like cards, one from each group in turn."""

    arithmetic = "any"

    def top_shapes(self, bottom: Shape) -> list[Shape]:
        self.require_axes(bottom, 2)
        if bottom[1] % self.require_positive("group"):
            raise self.error(f"group {self.options.group} must divide {bottom[1]} channels", "group")
        return [bottom]

    def forward(self, bottom: Tensor) -> list[Tensor]:
        return [bottom.unflatten(1, (self.options.group, -1)).transpose(1, 2).flatten(1, 2)]


@register("Normalize", options="norm_param")
class Normalize(Layer):
    """Divides by the L2 norm of each sample, or of each position's channels, then applies a learned scale."""

    def top_shapes(self, bottom: Shape) -> list[Shape]:
        self.require_axes(bottom, 2)
        return [bottom]

    def blob_specs(self, bottom: Shape) -> list[BlobSpec]:
        given = self.options.HasField("scale_filler")
        filler = self.options.scale_filler if given else schema.FillerParameter(value=1)
        return [BlobSpec("scale", () if self.options.channel_shared else (bottom[1],), filler)]

    def forward(self, bottom: Tensor, *, scale: Tensor) -> list[Tensor]:
        axes = tuple(range(1, bottom.ndim)) if self.options.across_spatial else 1
        norm = torch.sqrt(bottom.square().sum(axes, keepdim=True) + self.options.eps)
        return [bottom / norm * scale.reshape(-1, *[1] * (bottom.ndim - 2))]

    def is_batch_separable(self, bottom: Shape) -> bool:
        return True


@register("Axpy", bottoms=3)
class Axpy(Layer):
    """a * x + y, where a has one value for each sample and channel: SENet's gate and shortcut in one."""

    def top_shapes(self, a: Shape, x: Shape, y: Shape) -> list[Shape]:
        self.require_shape(2, y, x)
        if len(x) < 2 or a[:2] != x[:2] or any(side != 1 for side in a[2:]):
            raise self.error(
                f"bottom {self.describe_bottom(0, a)} must have one value "
                f"for each sample and channel of {self.describe_bottom(1, x)}"
            )
        return [x]

    def forward(self, a: Tensor, x: Tensor, y: Tensor) -> list[Tensor]:
        if a.ndim != x.ndim:
            a = a.reshape(*x.shape[:2], *[1] * (x.ndim - 2))
        return [a * x + y]

    def is_batch_separable(self, *bottoms: Shape) -> bool:
        return True
