"""Fast R-CNN's ROIPooling."""

import math

from caffe_repro.layers.base import Layer
from caffe_repro.layers.forks.standalone import Standalone
from caffe_repro.layers.lazy import Tensor, torch
from caffe_repro.layers.registry import register
from caffe_repro.proto.schema import Shape


@register("ROIPooling", options="roi_pooling_param", bottoms=2)
class ROIPooling(Layer):
    def top_shapes(self, features: Shape, regions: Shape) -> list[Shape]:
        self.require_4d(features)
        if math.prod(regions[1:]) != 5:
            raise self.error(f"bottom {self.describe_bottom(1, regions)} must have rows of (image, x1, y1, x2, y2)")
        return [(regions[0], features[1], self.require_positive("pooled_h"), self.require_positive("pooled_w"))]

    def forward(self, features: Tensor, regions: Tensor) -> list[Tensor]:
        size = (self.options.pooled_h, self.options.pooled_w)
        try:
            return [roi_max_pool(features, regions.flatten(1), size=size, scale=self.options.spatial_scale)]
        except ValueError as error:
            raise self.error(str(error)) from None


@Standalone
def roi_max_pool(features: Tensor, regions: Tensor, *, size: tuple[int, int], scale: float) -> Tensor:
    """Cuts each region (image, x1, y1, x2, y2) into a grid, and takes each cell's maximum. An empty cell gives 0."""
    regions = regions.detach().float().cpu()
    images = regions[:, 0].long().tolist()
    if not regions.isfinite().all() or not all(0 <= image < len(features) for image in images):
        raise ValueError("a region is not finite, or names an image that is not in the batch")
    scaled = regions[:, 1:] * scale
    x1, y1, x2, y2 = (scaled.double() + 0.5 * scaled.sign()).trunc().float().t()  # halves round away from zero
    rows = _cell_bounds(y1, y2, size[0], features.shape[2])
    columns = _cell_bounds(x1, x2, size[1], features.shape[3])
    pooled = [features.new_zeros(0, features.shape[1], *size)]
    for image, down, across in zip(images, rows, columns, strict=True):
        top, left = down[0][0], across[0][0]
        region = features[image, :, top : down[-1][1], left : across[-1][1]]
        # Columns first, so that a tie's gradient goes to the first element in row-major order.
        pooled.append(_cell_maxima(_cell_maxima(region, across, dim=2), down, dim=1)[None])
    return torch.cat(pooled)


def _cell_bounds(first: Tensor, last: Tensor, cells: int, side: int) -> list[list[list[int]]]:
    """[start, stop) for each region and cell. The float32 rounding is part of the definition."""
    edges = (last - first + 1).clamp(min=1)[:, None] / cells * torch.arange(cells + 1)
    bounds = torch.stack([edges[:, :-1].floor(), edges[:, 1:].ceil()], dim=2) + first[:, None, None]
    return bounds.clamp(0, side).long().tolist()


def _cell_maxima(region: Tensor, bounds: list[list[int]], dim: int) -> Tensor:
    cells = [region.narrow(dim, start - bounds[0][0], stop - start) for start, stop in bounds]
    return torch.stack([cell.max(dim).values if cell.shape[dim] else cell.sum(dim) for cell in cells], dim)
