import json
import struct
import subprocess
import sys
import tarfile
import zlib
from pathlib import Path

import cv2
import numpy as np
import pytest

from caffe_repro import limits
from tests.support.processes import CAFFE_REPRO

RELU = 'layer { name: "relu" type: "ReLU" bottom: "x" top: "x" }\n'
INPUT = 'layer { name: "x" type: "Input" top: "x" input_param { shape { dim: 1 } } }\n'


def test_the_most_layers_and_one_more(cli):
    Path("deep.prototxt").write_text(INPUT + RELU * (limits.LAYERS - 1))
    assert len(json.loads(cli("inspect", "deep.prototxt", "--json").out)["layers"]) == 10_000
    Path("deep.prototxt").write_text(INPUT + RELU * limits.LAYERS)
    assert "deep.prototxt:10001: it has over 10,000 layers" in cli("inspect", "deep.prototxt", code=1).err


@pytest.mark.parametrize(
    ("piece", "count", "message"),
    [("layer {", 10**6, "nest over 16 deep"), ("#", 2**24 + 1, "over the limit for a prototxt")],
)
def test_oversized_text(cli, piece, count, message):
    Path("big.prototxt").write_text(piece * count)
    assert message in cli("inspect", "big.prototxt", code=1).err


def test_an_oversized_image_is_refused_by_its_header():
    png = bytearray(cv2.imencode(".png", np.zeros((1, 1, 3), np.uint8))[1])
    png[16:24] = struct.pack(">II", 20_000, 20_000)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    Path("train/ant/huge.png").write_bytes(png)
    done = subprocess.run([sys.executable, *CAFFE_REPRO, "make-lmdb", "train", "db"], capture_output=True, text=True)
    assert 'image "ant/huge.png": the image is over the limit of 100,000,000 pixels' in done.stderr


def test_a_sliver_is_not_enlarged_without_bound(cli):
    cv2.imwrite("train/ant/sliver.png", np.zeros((1, 5000, 3), np.uint8))
    assert "resized to 256x1280000" in cli("make-lmdb", "train", "db", "--resize-short", 256, code=1).err


def test_an_archives_paths_are_never_written_to(cli):
    with tarfile.open("inner.tar", "w") as inner:
        inner.add("train/ant/000.png", "../../escaped.png")
    Path("box").mkdir()
    with tarfile.open("box/outer.tar", "w") as outer:
        outer.add("inner.tar", "../n00000001.tar")
    before = set(Path().rglob("*"))
    cli("make-lmdb", "box/outer.tar", "box/db")
    assert {path.as_posix() for path in set(Path().rglob("*")) - before} == {
        "box/db",
        "box/db/data.mdb",
        "box/db/caffe_repro.json",
    }
