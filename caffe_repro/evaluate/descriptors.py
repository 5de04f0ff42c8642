"""Features for other tasks, as in the paper's Appendix B."""

from collections.abc import Sequence

import numpy as np

from caffe_repro.data.records import Records
from caffe_repro.evaluate.engine import Tuning
from caffe_repro.evaluate.model import Model
from caffe_repro.evaluate.protocol import score
from caffe_repro.evaluate.views import Pass
from caffe_repro.fast.world import World
from caffe_repro.progress import Tracker, untracked
from caffe_repro.proto.blobs import Floats
from caffe_repro.vgg import paper


def descriptors(
    records: Records,
    model: Model,
    world: World,
    tuning: Tuning,
    scales: Sequence[int] = (),
    concatenate: bool = False,
    track: Tracker = untracked,
) -> Floats:
    """The blob averaged over positions and flips, then averaged or joined over scales, then L2-normalised."""
    scales = scales or [paper.scaled(scale, model.input_shape[1]) for scale in paper.JITTER_TEST_SCALES]
    passes = [Pass(model, "dense", scale, target=index if concatenate else 0) for index, scale in enumerate(scales)]
    joined = np.concatenate(score(records, passes, world, tuning, track)[0], axis=1)
    return joined / np.maximum(np.linalg.norm(joined, axis=1, keepdims=True), np.finfo(np.float32).tiny)
