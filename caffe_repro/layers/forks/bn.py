"""BN, a name that SegNet and PSPNet gave to two different batch normalisation layers."""

from functools import cached_property

from caffe_repro.layers.base import BlobSpec, Layer, Window
from caffe_repro.layers.lazy import F, Tensor, torch
from caffe_repro.layers.registry import register
from caffe_repro.proto import schema
from caffe_repro.proto.schema import Shape, enum_name

_SEGNET_FIELDS = {"bn_mode", "scale_filler", "shift_filler"}
_SEGNET_EPS = 1e-9


@register("BN", options="bn_param", tops=range(1, 4))
class BN(Layer):
    """SegNet's stores a scale and a shift, into which the statistics are folded for inference.

    PSPNet's stores a slope, a bias, and moving averages of the mean and of the biased variance.
    """

    @cached_property
    def is_segnet(self) -> bool:
        dialects = {field.name in _SEGNET_FIELDS for field, _ in self.options.ListFields()}
        if len(dialects) != 1:
            raise self.error(
                "bn_param does not tell whether this is SegNet's BN or PSPNet's",
                hint="SegNet's has bn_mode, scale_filler and shift_filler; "
                "PSPNet's has slope_filler, bias_filler, momentum, eps and frozen",
            )
        return dialects.pop()

    @property
    def uses_batch_statistics(self) -> bool:
        if self.is_segnet:
            return enum_name(self.options, "bn_mode") == "LEARN"  # whatever the phase
        return self.training and not self.options.frozen

    def top_shapes(self, bottom: Shape) -> list[Shape]:
        self.require_axes(bottom, 2)
        per_channel = (1, bottom[1], 1, 1)
        if len(bottom) > 4:
            raise self.error(f"bottom {self.describe_bottom(0, bottom)} must have at most 4 axes")
        if len(self.node.tops) > 1 and not (self.is_segnet and self.uses_batch_statistics):
            raise self.error("only SegNet's BN with bn_mode LEARN has tops for the mean and the variance")
        top = (*bottom, 1, 1)[:4] if self.is_segnet else bottom
        return [top, per_channel, per_channel][: len(self.node.tops)]

    def blob_specs(self, bottom: Shape) -> list[BlobSpec]:
        options, shape = self.options, (1, bottom[1], 1, 1)
        if self.is_segnet:
            return [BlobSpec("scale", shape, options.scale_filler), BlobSpec("shift", shape, options.shift_filler)]
        return [
            # `frozen` keeps the solver off these two, whatever their lr_mult.
            BlobSpec("scale", shape, options.slope_filler, is_statistic=options.frozen),
            BlobSpec("shift", shape, options.bias_filler, is_statistic=options.frozen),
            BlobSpec("mean", shape, is_statistic=True),
            BlobSpec("variance", shape, schema.FillerParameter(value=options.frozen), is_statistic=True),
        ]

    def forward(self, bottom: Tensor, **blobs: Tensor) -> list[Tensor]:
        return self._as_segnet(bottom, **blobs) if self.is_segnet else [self._as_pspnet(bottom, **blobs)]

    def _as_segnet(self, bottom: Tensor, scale: Tensor, shift: Tensor) -> list[Tensor]:
        if not self.uses_batch_statistics:
            return [_as_4d(bottom) * scale + shift]
        normalized, mean, variance = _standardized(_as_4d(bottom), _SEGNET_EPS)
        return [normalized * scale + shift, mean.detach(), variance.detach()][: len(self.node.tops)]

    def _as_pspnet(self, bottom: Tensor, scale: Tensor, shift: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        if not self.uses_batch_statistics:
            return F.batch_norm(
                bottom, mean.flatten(), variance.flatten(), scale.flatten(), shift.flatten(), eps=self.options.eps
            )
        normalized, batch_mean, batch_variance = _standardized(_as_4d(bottom), self.options.eps)
        with torch.no_grad():
            mean.lerp_(batch_mean, 1 - self.options.momentum)
            variance.lerp_(batch_variance, 1 - self.options.momentum)
        return (normalized * scale + shift).reshape_as(bottom)

    def windows(self, bottom: Shape) -> tuple[Window, ...] | None:
        return ()

    def is_batch_separable(self, bottom: Shape) -> bool:
        return not self.uses_batch_statistics


def _as_4d(bottom: Tensor) -> Tensor:
    return bottom if bottom.ndim == 4 else bottom.reshape((*bottom.shape, 1, 1)[:4])


def _standardized(bottom: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """Also gives the mean and the biased variance. Unlike F.batch_norm, it accepts one value per channel."""
    mean = bottom.mean((0, 2, 3), keepdim=True)
    centered = bottom - mean
    variance = centered.square().mean((0, 2, 3), keepdim=True)
    return centered / torch.sqrt(variance + eps), mean, variance
