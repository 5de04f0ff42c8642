import runpy
from pathlib import Path

import pytest

from caffe_repro.export import job, run_alone, to_torch
from caffe_repro.export.source import SOURCE_FILE
from caffe_repro.proto.prototxt import parse_net
from tests.support.small_nets import seeded_net


@pytest.fixture
def without_subprocess(monkeypatch):
    """Runs an export's own check in this process, as a new one spends seconds on importing torch."""
    monkeypatch.setattr(to_torch, "_run_alone", lambda model, files, graph: run_alone.run(model, files))


@pytest.fixture
def export(without_subprocess):
    """`export(prototxt, target)` gives the reference net, and the loaded module or the ONNX file."""

    def run(prototxt, target="torch", **options):
        net = seeded_net(prototxt, input_shapes=options.pop("all_shapes", None))
        net.save("net.caffemodel")
        job.export_net(parse_net(prototxt), "net.caffemodel", target, "out", force=True, **options)
        return net, runpy.run_path(f"out/{SOURCE_FILE}")["load"]() if target == "torch" else Path("out")

    return run
