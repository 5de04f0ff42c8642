"""Each script under real pycaffe and under ours, with only the import changed."""

import shutil
import sys
import tarfile
from pathlib import Path

import cv2
import numpy as np
import pytest

from tests.support.images import picture
from tests.support.oracle import relative_error

SCRIPTS = Path(__file__).with_name("scripts")


def source_of(name):
    return (SCRIPTS / f"{name}.py").read_text()


def results():
    with np.load("results.npz") as arrays:
        found = dict(arrays)
    for path in [Path("results.npz"), *Path().glob("tuned_iter_*")]:
        path.unlink()
    return found


def under_caffe(caffe, name):
    caffe.script(source_of(name))
    return results()


def assert_same_under_ours(name, theirs, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    source = source_of(name).replace("import caffe\n", "import caffe_repro.pycaffe as caffe\n", 1)
    exec(compile(source, SCRIPTS / f"{name}.py", "exec"), {})
    ours = results()
    assert {key: (a.shape, a.dtype) for key, a in ours.items()} == {k: (a.shape, a.dtype) for k, a in theirs.items()}
    errors = {key: relative_error(ours[key], theirs[key]) for key in ours if ours[key].dtype.kind == "f"}
    print("worst:", max(errors.items(), key=lambda item: item[1]))
    assert {key: error for key, error in errors.items() if not error < 1e-5} == {}
    for key in ours.keys() - errors.keys():
        assert ours[key].tolist() == theirs[key].tolist(), key


@pytest.fixture(autouse=True)
def _images():
    cv2.imwrite("large.png", picture(0, 0, 53, 70))
    cv2.imwrite("small.png", picture(1, 1, 9, 12))
    cv2.imwrite("grey.png", picture(2, 2, 16, 16)[:, :, 0])
    cv2.imwrite("alpha.png", picture(3, 3, 30, 11)[:, :, [0, 1, 2, 0]])
    cv2.imwrite("deep.png", picture(0, 4)[:, :, 0].astype(np.uint16) * 201)


@pytest.mark.parametrize("name", sorted(path.stem for path in SCRIPTS.glob("*.py")))
def test_a_script_gives_caffes_results(name, from_caffe, monkeypatch):
    assert_same_under_ours(name, from_caffe(f"pycaffe_{name}", lambda caffe: under_caffe(caffe, name)), monkeypatch)


def test_classification_with_a_trained_model_and_photographs(caffe, shared, monkeypatch):
    for suffix in ("prototxt", "caffemodel"):
        shutil.copyfile(shared / f"corpus/trained/cifar10_quick_v1.{suffix}", f"deploy.{suffix}")
    with tarfile.open(shared / "data/imagenet-100.tar") as archive:
        photographs = [member for member in archive if member.name.endswith(".JPEG")][:2]
        for member, name in zip(photographs, ("large.png", "small.png"), strict=True):  # JPEG decoders differ
            cv2.imwrite(name, cv2.imdecode(np.frombuffer(archive.extractfile(member).read(), np.uint8), 1))
    assert_same_under_ours("classification", under_caffe(caffe, "classification"), monkeypatch)
