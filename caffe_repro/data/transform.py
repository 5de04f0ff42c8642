"""A checked transform_param, and its geometric half: the resize and the crop, done on uint8."""

from dataclasses import dataclass

import numpy as np

from caffe_repro.data import images
from caffe_repro.data.images import BadImageError, Color, Image
from caffe_repro.proto.blobs import Floats, read_blob_file
from caffe_repro.proto.positions import Origin
from caffe_repro.proto.schema import Message, Shape, format_shape


@dataclass(frozen=True)
class Transform:
    color: Color = "stored"
    warp: tuple[int, int] | None = None  # ImageData's new_height and new_width
    short_sides: range | None = None
    crop: int = 0
    mean_pixel: tuple[float, ...] = ()
    mean_image: Floats | None = None  # HWC, of the size before the crop
    color_shift: Floats | None = None  # turns three standard normals into a shift
    scale: float = 1.0
    mirror: bool = False
    owner: str | None = None  # the layer that it belongs to, for errors

    @classmethod
    def from_message(cls, options: Message, origin: Origin) -> "Transform":
        if options.force_color and options.force_gray:
            raise origin.at("force_gray").error("force_color and force_gray are both set")
        if options.mean_file and options.mean_value:
            raise origin.at("mean_file").error("mean_file and mean_value are both given", hint="keep one")
        return cls(
            color="color" if options.force_color else "gray" if options.force_gray else "stored",
            short_sides=_short_sides(options, origin),
            crop=options.crop_size,
            mean_pixel=tuple(options.mean_value),
            mean_image=_mean_image(options.mean_file, origin.at("mean_file")) if options.mean_file else None,
            color_shift=_color_shift(options.color_shift, origin) if options.HasField("color_shift") else None,
            scale=options.scale,
            mirror=options.mirror,
            owner=origin.part,
        )

    def cut(self, image: Image, draws: tuple[float, float, float] | None) -> tuple[Image, int, int]:
        """The crop and its top and left offsets: from uniform draws in training, else the centre."""
        if self.warp:
            image = images.resize(image, *self.warp)
        size = image.shape[:2]
        if self.short_sides:
            position = int(draws[0] * len(self.short_sides)) if draws else (len(self.short_sides) - 1) // 2
            size = images.size_at_short_side(size[0], size[1], self.short_sides[position])
        self.check((*size, image.shape[2]))
        if not self.crop:
            return images.resize(image, *size), 0, 0
        spare_rows, spare_columns = size[0] - self.crop, size[1] - self.crop
        top = int(draws[1] * (spare_rows + 1)) if draws else spare_rows // 2
        left = int(draws[2] * (spare_columns + 1)) if draws else spare_columns // 2
        return images.resized_corner(image, size, top + self.crop, left + self.crop)[top:, left:], top, left

    def check(self, shape: Shape) -> None:
        """Of the image as it is just before the crop."""
        height, width, channels = shape
        if min(height, width) < self.crop:
            problem = f"crop_size is {self.crop}"
        elif self.mean_image is not None and self.mean_image.shape != shape:
            problem = f"the mean image is {images.describe_size(self.mean_image)}"
        elif len(self.mean_pixel) not in (0, 1, channels):
            problem = f"there are {len(self.mean_pixel)} mean values (force_color: true expands grey images)"
        elif self.color_shift is not None and channels != 3:
            problem = "color_shift needs 3 channels"
        else:
            return
        place = f"in {self.owner} " if self.owner else ""
        raise BadImageError(f"the image is {format_shape((channels, height, width))}, but {place}{problem}")


def _short_sides(options: Message, origin: Origin) -> range | None:
    smallest, largest = options.short_side, options.max_short_side or options.short_side
    if not largest:
        return None
    if not options.crop_size:
        raise origin.at("short_side").error("short_side needs a crop_size, since images differ in shape")
    if not options.crop_size <= smallest <= largest:
        raise origin.at("short_side").error(
            f"crop_size ({options.crop_size}), short_side ({smallest}) and max_short_side must not decrease"
        )
    return range(smallest, largest + 1)


def _mean_image(written: str, origin: Origin) -> Floats:
    path = origin.find(written, "mean file", hint=f"make it with: caffe-repro mean DATABASE {written}")
    mean = read_blob_file(path, "mean file")
    if mean.ndim < 3 or mean.size != np.prod(mean.shape[-3:]):
        raise origin.error(f"{path} holds a blob of shape {mean.shape}, not one image")
    return np.ascontiguousarray(mean.reshape(mean.shape[-3:]).transpose(1, 2, 0))


def _color_shift(options: Message, origin: Origin) -> Floats:
    if len(options.eigenvalue) != 3 or len(options.eigenvector) != 9:
        raise origin.at("color_shift").error("color_shift takes 3 eigenvalues and 9 eigenvector entries")
    directions = np.reshape(options.eigenvector, (3, 3))
    return (options.std * np.array(options.eigenvalue)[:, None] * directions).astype(np.float32)
