"""Where in an image the dense net sees a class."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
import torch

from caffe_repro.data import images
from caffe_repro.data.images import Image
from caffe_repro.data.records import Records
from caffe_repro.evaluate.model import Model
from caffe_repro.evaluate.views import Pass
from caffe_repro.files import atomic_output
from caffe_repro.proto.blobs import Floats


@torch.no_grad()
def score_map(model: Model, image: Image, scale: int) -> Floats:
    """Class scores before softmax, as (classes, rows, columns)."""
    dense = Pass(model, "dense", scale)
    resized = dense.views(images.resize(image, *dense.size_of(image)))[0].pixels
    batch = model.augment(torch.tensor(resized[None], device=model.net.device))
    return model.dense_net.maps(batch, [resized.shape[:2]])[0].cpu().numpy()


def write_score_map(path: Path, passes: Sequence[Pass], records: Records, index: int, label: int) -> None:
    """A PNG of the image, and beside it the class's score at each position, from its lowest to its highest."""
    model = passes[0].model
    scale = max(each.scale if isinstance(each.scale, int) else 2 * max(model.input_shape[1:]) for each in passes)
    image, _ = records.read(index, model.color)
    scores = score_map(model, image, scale)[label]
    photo = np.broadcast_to(shown := images.resize_short_side(image, scale), (*shown.shape[:2], 3))
    levels = np.round(255 * (scores - scores.min()) / (np.ptp(scores) or 1)).astype(np.uint8)
    cells = cv2.resize(levels, photo.shape[1::-1], interpolation=cv2.INTER_NEAREST)
    heat = 0.65 * cv2.applyColorMap(cells, cv2.COLORMAP_INFERNO) + 0.35 * photo
    with atomic_output(path) as partial:
        partial.write_bytes(cv2.imencode(".png", np.hstack([photo, heat.astype(np.uint8)]))[1].tobytes())
