"""Layers that rescale values by their neighbours."""

from caffe_repro.layers.base import BlobSpec, Layer, Window, with_gradient_of
from caffe_repro.layers.lazy import F, Tensor, torch
from caffe_repro.layers.registry import register
from caffe_repro.proto.schema import Shape, enum_name


@register("LRN", options="lrn_param")
class LRN(Layer):
    def top_shapes(self, bottom: Shape) -> list[Shape]:
        self.require_4d(bottom)
        if self.options.local_size % 2 == 0:
            raise self.error("local_size must be odd", "local_size")
        return [bottom]

    def forward(self, bottom: Tensor) -> list[Tensor]:
        size, alpha, beta = self.options.local_size, self.options.alpha, self.options.beta
        squares = bottom.square()
        if self._across_channels:
            # Torch's own local_response_norm takes three times as long as Caffe on a CPU.
            padded = F.pad(squares, (0, 0, 0, 0, size // 2, size // 2))
            shifted = [padded.narrow(1, start, bottom.shape[1]) for start in range(size)]
            base = sum(shifted[1:], shifted[0]) * (alpha / size) + self.options.k
        else:
            # Within a channel Caffe ignores k, and trained models rely on that.
            base = F.avg_pool2d(squares, size, 1, size // 2) * alpha + 1
        return [bottom * torch.exp(torch.log(base) * -beta)]  # twice as fast as pow

    def windows(self, bottom: Shape) -> tuple[Window, ...] | None:
        return () if self._across_channels else (Window(self.options.local_size, 1),) * 2

    def is_batch_separable(self, bottom: Shape) -> bool:
        return True

    @property
    def breaks_in_place(self) -> bool:
        return self._across_channels

    @property
    def _across_channels(self) -> bool:
        return enum_name(self.options, "norm_region") == "ACROSS_CHANNELS"


@register("Softmax", options="softmax_param")
class Softmax(Layer):
    def top_shapes(self, bottom: Shape) -> list[Shape]:
        self.resolve_axis(self.options.axis, bottom)
        return [bottom]

    def forward(self, bottom: Tensor) -> list[Tensor]:
        return [F.softmax(bottom, self.options.axis)]

    def windows(self, bottom: Shape) -> tuple[Window, ...] | None:
        return () if self.resolve_axis(self.options.axis, bottom) == 1 else None

    def is_batch_separable(self, bottom: Shape) -> bool:
        return self.resolve_axis(self.options.axis, bottom) > 0


@register("BatchNorm", options="batch_norm_param")
class BatchNorm(Layer):
    """Has no scale or shift. Its blobs are decayed sums: of means, of variances, and of ones to divide them by."""

    def top_shapes(self, bottom: Shape) -> list[Shape]:
        self.require_axes(bottom, 2)
        return [bottom]

    def blob_specs(self, bottom: Shape) -> list[BlobSpec]:
        shapes = {"mean_sum": (bottom[1],), "variance_sum": (bottom[1],), "weight_sum": (1,)}
        return [BlobSpec(name, shape, is_statistic=True) for name, shape in shapes.items()]

    def forward(self, bottom: Tensor, *, mean_sum: Tensor, variance_sum: Tensor, weight_sum: Tensor) -> list[Tensor]:
        if self.uses_stored_statistics:
            factor = torch.where(weight_sum == 0, 0.0, 1 / weight_sum)
            return [F.batch_norm(bottom, mean_sum * factor, variance_sum * factor, eps=self.options.eps)]
        mean, variance = torch.zeros_like(mean_sum), torch.zeros_like(variance_sum)
        if bottom.numel() == bottom.shape[1]:  # one value per channel, which torch refuses
            top, mean = bottom * 0, bottom.detach().flatten()
        else:
            # A momentum of 1 leaves this batch's mean and unbiased variance in the two buffers.
            top = torch.batch_norm(bottom, None, None, mean, variance, True, 1.0, self.options.eps, True)
        with torch.no_grad():
            for total, latest in ((mean_sum, mean), (variance_sum, variance), (weight_sum, 1)):
                total.mul_(self.options.moving_average_fraction).add_(latest)
        return [top]

    def windows(self, bottom: Shape) -> tuple[Window, ...] | None:
        return ()

    def is_batch_separable(self, bottom: Shape) -> bool:
        return self.uses_stored_statistics

    @property
    def uses_stored_statistics(self) -> bool:
        return self.options.use_global_stats if self.options.HasField("use_global_stats") else not self.training


@register("MVN", options="mvn_param")
class MVN(Layer):
    """Normalises each sample's channels, one by one or together. The top always has 4 axes."""

    def top_shapes(self, bottom: Shape) -> list[Shape]:
        if len(bottom) > 4:
            raise self.error(f"bottom {self.describe_bottom(0, bottom)} must have at most 4 axes")
        return [(*bottom, *[1] * (4 - len(bottom)))]

    def forward(self, bottom: Tensor) -> list[Tensor]:
        if bottom.ndim < 4:
            bottom = bottom.reshape(*bottom.shape, *[1] * (4 - bottom.ndim))
        axes = (1, 2, 3) if self.options.across_channels else (2, 3)
        centred = bottom - bottom.mean(axes, keepdim=True)
        if not self.options.normalize_variance:
            return [centred]
        variance = centred.square().mean(axes, keepdim=True)
        spread = variance.detach().sqrt() + self.options.eps
        # Caffe's backward pass takes the spread for the variance's root, eps and all.
        return [centred / (with_gradient_of(spread, variance / (2 * spread)) if bottom.requires_grad else spread)]

    def is_batch_separable(self, bottom: Shape) -> bool:
        return bool(bottom)
