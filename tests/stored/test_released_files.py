"""Files that released versions wrote. They are never regenerated: a new format gets a new folder."""

import shutil
from pathlib import Path

import pytest

from caffe_repro import load_net
from caffe_repro.data.opening import open_records
from tests.support.oracle import relative_error
from tests.support.training import weights_in


@pytest.mark.parametrize(("folder", "suffix"), [("binaryproto", ""), ("hdf5", ".h5")])
def test_version_1_resumes_to_the_weights_that_it_reached(cli, folder, suffix):
    shutil.copytree(Path(__file__).with_name("v1"), ".", dirs_exist_ok=True)
    cli("train-from-prototxt", "solver.prototxt", "--resume", f"{folder}/run_iter_5.solverstate{suffix}", "--out", "on")
    reached = f"{folder}/run_iter_10.caffemodel{suffix}"
    assert relative_error(weights_in("on/run_iter_10.caffemodel.h5"), weights_in(reached)) < 1e-5
    assert load_net("net.prototxt", reached).class_names == open_records("train_lmdb").class_names
    assert open_records("train_lmdb").class_names == ("ant", "bee", "cat", "dog")
