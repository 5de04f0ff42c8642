import logging
import os
import shutil
import signal
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import settings

from caffe_repro.cli import app
from tests.support.oracle import RECORDED, Caffe

settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=60)
settings.register_profile("long", deadline=None, database=None, max_examples=20_000)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--record", action="store_true", help="rewrite tests/recorded from real Caffe")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


def unavailable(reason):
    """CI must have everything; users need not."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def free_disk(monkeypatch):
    """`free_disk(bytes)` sets what the disk seems to have left, so that no result depends on the machine's."""
    usage = shutil.disk_usage(".")

    def pretend(free):
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=free))

    pretend(10**12)
    return pretend


@pytest.fixture(scope="session")
def shared():
    """Third-party nets, models and photographs, kept beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "corpus").is_dir():
        unavailable(f"needs {folder}")
    return folder


@pytest.fixture
def caffe(tmp_path):
    if not os.environ.get("CAFFE_PYTHON"):
        unavailable("needs real Caffe: set CAFFE_PYTHON")
    return Caffe(Path(os.environ["CAFFE_PYTHON"]), tmp_path)


@pytest.fixture
def from_caffe(request):
    """`from_caffe(name, compute)` gives the arrays of `compute(caffe)`, or without Caffe their recording."""

    def results(name, compute):
        recording = RECORDED / f"{name}.npz"
        recorded = None
        if not request.config.getoption("--record"):
            with np.load(recording) as arrays:
                recorded = dict(arrays)
            if not os.environ.get("CAFFE_PYTHON") and not os.environ.get("CI"):
                return recorded
        live = compute(request.getfixturevalue("caffe"))
        if recorded is None:
            recording.parent.mkdir(parents=True, exist_ok=True)
            np.savez_compressed(recording, **live)
        else:
            shapes = [{key: np.shape(array) for key, array in arrays.items()} for arrays in (live, recorded)]
            assert shapes[0] == shapes[1], f"{recording.name} is stale: run pytest --record"
        return live

    return results


class Result(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    """Runs `caffe-repro ARGUMENTS` in this process. A traceback fails the test."""

    def run(*arguments, code=0):
        capsys.readouterr()
        on_termination = signal.getsignal(signal.SIGTERM)
        with pytest.raises(SystemExit) as stopped:
            app.run(app.main_app(), [str(argument) for argument in arguments])
        signal.signal(signal.SIGTERM, on_termination)  # a forked worker that inherits the handler can miss the signal
        result = Result(stopped.value.code, *capsys.readouterr())
        assert result.code == code, result.err
        return result

    yield run
    logger = logging.getLogger("caffe_repro")
    logger.handlers, logger.propagate = [], True
