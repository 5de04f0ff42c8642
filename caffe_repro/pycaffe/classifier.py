"""pycaffe's Classifier."""

from collections.abc import Iterable, Sequence

import numpy as np

from caffe_repro.errors import CaffeReproError, StrPath
from caffe_repro.layers.host_blobs import TEST
from caffe_repro.proto.blobs import Floats
from caffe_repro.pycaffe import io
from caffe_repro.pycaffe.net import Net


class Classifier(Net):
    """A TEST net that takes images of any size. They are warped to `image_dims`, and then cropped."""

    def __init__(
        self,
        model_file: StrPath,
        pretrained_file: StrPath,
        image_dims: Sequence[int] | None = None,
        mean: io.Array | None = None,
        input_scale: float | None = None,
        raw_scale: float | None = None,
        channel_swap: Sequence[int] | None = None,
    ):
        super().__init__(model_file, TEST, weights=pretrained_file)
        if len(self.inputs) != 1 or len(shape := self.blobs[self.inputs[0]].shape) != 4:
            raise CaffeReproError("a Classifier needs a deploy net, with one input of images", model_file)
        name = self.inputs[0]
        self.crop_dims = np.array(shape[2:])
        self.image_dims = self.crop_dims if image_dims is None or not len(image_dims) else image_dims
        self.transformer = io.Transformer({name: shape})
        self.transformer.set_transpose(name, (2, 0, 1))
        settings = {"mean": mean, "input_scale": input_scale, "raw_scale": raw_scale, "channel_swap": channel_swap}
        for setting, value in settings.items():
            if value is not None:
                getattr(self.transformer, f"set_{setting}")(name, value)

    def predict(self, inputs: Iterable[io.Array], oversample: bool = True) -> Floats:
        """The first output for each image: the mean over ten crops, or that of the centre."""
        name, resized = self.inputs[0], [io.resize_image(image, self.image_dims) for image in inputs]
        crops = (
            io.oversample(resized, self.crop_dims)
            if oversample
            else [io.center_crop(image, self.crop_dims) for image in resized]
        )
        batch = np.array([self.transformer.preprocess(name, crop) for crop in crops])
        scores = self.forward_all(None, **{name: batch})[self.outputs[0]]
        return scores.reshape(len(resized), 10, -1).mean(axis=1) if oversample else scores
