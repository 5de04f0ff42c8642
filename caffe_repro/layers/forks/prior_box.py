"""SSD's PriorBox: the default boxes that a feature map's predictions are relative to."""

import math

from caffe_repro.layers.base import Layer
from caffe_repro.layers.lazy import Tensor, torch
from caffe_repro.layers.registry import register
from caffe_repro.proto.schema import Shape

_DEFAULT_VARIANCE = 0.1
_SAME_RATIO = 1e-6


@register("PriorBox", options="prior_box_param", bottoms=2)
class PriorBox(Layer):
    """Reads only the sizes of a feature map and of the image. The top is 1 x 2 x 4P: corners, then variances."""

    def top_shapes(self, features: Shape, image: Shape) -> list[Shape]:
        for index, bottom in enumerate((features, image)):
            if len(bottom) != 4:
                raise self.error(f"bottom {self.describe_bottom(index, bottom)} must have 4 axes")
        options = self.options
        if not options.min_size:
            raise self.error("min_size is missing", hint="set it in prior_box_param")
        for field in ("min_size", "max_size", "aspect_ratio", "variance"):
            if not all(0 < value < math.inf for value in getattr(options, field)):
                raise self.error(f"every {field} must be positive", field)
        if options.max_size and (
            len(options.max_size) != len(options.min_size)
            or any(large <= small for small, large in zip(options.min_size, options.max_size, strict=True))
        ):
            raise self.error("give one larger max_size for each min_size, or none", "max_size")
        if len(options.variance) not in (0, 1, 4):
            raise self.error("give one variance, or four", "variance")
        self._pair("img_size", "img")
        self._pair("step", "step")
        return [(1, 2, features[2] * features[3] * len(self._box_sizes()) * 4)]

    def _pair(self, field: str, stem: str) -> tuple[float, float] | None:
        """A width and a height, if the file gives them."""
        given = [name for name in (field, f"{stem}_w", f"{stem}_h") if self.options.HasField(name)]
        if not given:
            return None
        values = [getattr(self.options, name) for name in given]
        if given not in ([field], [f"{stem}_w", f"{stem}_h"]) or not all(value > 0 for value in values):
            raise self.error(f"give either a positive {field}, or positive {stem}_h and {stem}_w", given[0])
        return values[0], values[-1]

    def _box_sizes(self) -> list[tuple[float, float]]:
        """The width and height of each box at one position, in the order of the net's predictions."""
        ratios = [1.0]
        for ratio in self.options.aspect_ratio:
            if all(abs(ratio - known) >= _SAME_RATIO for known in ratios):
                ratios += [ratio, 1 / ratio] if self.options.flip else [ratio]
        sizes: list[tuple[float, float]] = []
        # The fork cuts sizes down to whole pixels, and its models were trained that way.
        for index, side in enumerate(map(int, self.options.min_size)):
            sizes.append((side, side))
            if self.options.max_size:
                larger = math.sqrt(side * int(self.options.max_size[index]))
                sizes.append((larger, larger))
            sizes += [(side * math.sqrt(ratio), side / math.sqrt(ratio)) for ratio in ratios[1:]]
        return sizes

    def forward(self, features: Tensor, image: Tensor) -> list[Tensor]:
        def tensor(values: object) -> Tensor:
            return torch.tensor(values, dtype=features.dtype, device=features.device)

        rows, columns = features.shape[2:]
        image_size = tensor(self._pair("img_size", "img") or (image.shape[3], image.shape[2]))
        step = tensor(given) if (given := self._pair("step", "step")) else image_size / tensor((columns, rows))
        cells = torch.cartesian_prod(*(torch.arange(count, device=features.device) for count in (rows, columns)))
        centers = ((cells.flip(1) + self.options.offset) * step)[:, None]
        halves = tensor(self._box_sizes()) / 2
        corners = torch.cat([(centers - halves) / image_size, (centers + halves) / image_size], dim=2)
        if self.options.clip:
            corners = corners.clamp(0, 1)
        variances = tensor(list(self.options.variance) or [_DEFAULT_VARIANCE]).expand_as(corners)
        return [torch.stack([corners, variances]).reshape(1, 2, -1)]
