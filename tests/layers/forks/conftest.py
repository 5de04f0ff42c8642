import os
import re

import numpy as np
import pytest

from tests.conftest import unavailable
from tests.support.opencv import opencv_output
from tests.support.oracle import RECORDED
from tests.support.small_nets import seeded_net


@pytest.fixture
def with_opencv(request, tmp_path):
    """`with_opencv(prototxt, **inputs)` gives our only output and OpenCV 4's, or without OpenCV its recording."""
    recording = RECORDED / "opencv" / (re.sub(r"\W+", "_", request.node.name.removeprefix("test_")).strip("_") + ".npy")
    python, record = os.environ.get("OPENCV4_PYTHON"), request.config.getoption("--record")
    if not python and os.environ.get("CI"):
        unavailable("needs OpenCV 4: set OPENCV4_PYTHON")

    def run(prototxt, **inputs):
        net = seeded_net(prototxt)
        (ours,) = net(**inputs).values()
        if not python:
            return ours.detach().numpy(), np.load(recording)
        theirs = opencv_output(python, tmp_path, prototxt, net, inputs)
        if record:
            recording.parent.mkdir(parents=True, exist_ok=True)
            np.save(recording, theirs)
        assert np.load(recording).shape == theirs.shape, f"{recording.name} is stale: run pytest --record"
        return ours.detach().numpy(), theirs

    return run
