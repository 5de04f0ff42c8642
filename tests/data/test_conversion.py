import json
import multiprocessing
import pickle
import tracemalloc
from pathlib import Path

import cv2
import numpy as np
import pytest

from caffe_repro.data import conversion, datum
from caffe_repro.data.database import write_records
from caffe_repro.data.opening import open_records
from caffe_repro.data.statistics import measure
from caffe_repro.proto.blobs import read_blob_file
from caffe_repro.pycaffe.io import array_to_datum
from tests.support.images import picture, write_tree


@pytest.fixture
def listed():
    files = sorted(write_tree(Path("images"), per_class=3, size=(20, 30)).rglob("*.png"))
    Path("list.txt").write_text("".join(f"{file.relative_to('images')} {i // 3}\n" for i, file in enumerate(files)))
    return files


def contents(path):
    database = open_records(path)
    return [(database.name(index), database.record(index)) for index in range(len(database))]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("--raw", ""),
        ("--raw --resize 12x17", "-resize_height 12 -resize_width 17"),
        ("--raw --gray", "-gray"),
        ("", "-encoded"),
    ],
)
def test_records_and_keys_are_convert_imagesets(cli, from_caffe, listed, ours, theirs):
    def converted(caffe):
        caffe.tool("convert_imageset", *theirs.split(), "images/", "list.txt", "theirs")
        database = open_records("theirs")
        keys = [database.name(index) for index in range(12)]
        pixels, labels = zip(*(database.read(index, "stored") for index in range(12)), strict=True)
        assert contents("theirs") == contents("ours")
        return {"keys": np.array(keys), "pixels": np.stack(pixels[:2]), "labels": np.array(labels)}

    cli("make-lmdb", "list.txt", "ours", "--root", "images", "--no-shuffle", *ours.split())
    expected, database = from_caffe(f"convert_imageset{theirs.split(' ')[0]}", converted), open_records("ours")
    assert [(database.name(i), database.label(i)) for i in range(12)] == list(
        zip(expected["keys"], expected["labels"], strict=True)
    )
    assert np.array_equal([database.read(index, "stored")[0] for index in range(2)], expected["pixels"])


def test_mean_is_compute_image_means(cli, caffe, listed):
    caffe.tool("convert_imageset", "images/", "list.txt", "theirs")
    caffe.tool("compute_image_mean", "theirs", "theirs.binaryproto")
    cli("mean", "theirs", "ours.binaryproto")
    assert Path("ours.binaryproto").read_bytes() == Path("theirs.binaryproto").read_bytes()


def test_mean_pixel_and_colour_components(cli, listed):
    cli("make-lmdb", "images", "db")
    found = json.loads(cli("mean", "db", "mean.binaryproto", "--json").out)
    stack = np.stack([cv2.imread(str(file)) for file in listed])
    vectors, pixels = np.array(found["eigenvectors"]), stack.reshape(-1, 3)
    assert np.allclose(read_blob_file("mean.binaryproto")[0], stack.mean(0).transpose(2, 0, 1))
    assert np.allclose(found["mean_pixel"], pixels.mean(0))
    assert np.allclose(vectors.T * found["eigenvalues"] @ vectors, np.cov(pixels.T, bias=True))
    assert found["eigenvalues"] == sorted(found["eigenvalues"], reverse=True)


@pytest.mark.parametrize(("shape", "count"), [((3, 300, 400), 7), ((1, 2, 2), 600), ((5, 1, 1), 300)])
@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_sums_are_exact_over_several_blocks_and_tasks(shape, count, dtype):
    stack = np.random.default_rng(0).integers(250, 256, (count, *shape)).astype(dtype)
    records = ((b"%08d" % n, array_to_datum(planes).SerializeToString()) for n, planes in enumerate(stack))
    Path("db").mkdir()
    write_records(Path("db"), records)
    pixels = stack.swapaxes(0, 1).reshape(shape[0], -1).astype(float)
    assert np.array_equal(open_records("db").read(count - 1)[0], stack[-1].transpose(1, 2, 0))
    assert np.array_equal(measure(open_records("db")).mean_image, stack.mean(0, float).astype(np.float32))
    for with_image in (True, False):
        found = measure(open_records("db"), with_image)
        assert np.allclose(found.mean_pixel, pixels.mean(1), rtol=1e-12)
        expected = np.linalg.eigvalsh(np.atleast_2d(np.cov(pixels, bias=True)))[::-1] if shape[0] < 5 else []
        assert np.allclose(found.eigenvalues, expected, rtol=1e-9)


def test_by_default_the_files_own_bytes_in_a_seeded_shuffle(cli, listed):
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        cli("make-lmdb", "images", name, "--seed", seed)
    assert contents("a") == contents("b") != contents("c")
    assert not open_records("a").is_sorted_by_class()
    for key, record in contents("a"):
        assert datum.parse(record).data == Path("images", key[9:]).read_bytes()


def test_resize_short_keeps_the_aspect_ratio(cli, listed):
    cli("make-lmdb", "images", "db", "--resize-short", 10)
    assert (open_records("db").read(0)[0].shape, open_records("db").shrunk_to) == ((10, 15, 3), 10)


def test_a_bad_image_leaves_nothing_unless_it_is_skipped(cli, listed):
    listed[7].write_bytes(listed[7].read_bytes()[:-40])
    assert 'image "cat/001.png": the image is cut short' in cli("make-lmdb", "images", "db", code=1).err
    assert sorted(path.name for path in Path().iterdir()) == ["images", "list.txt"]
    assert "skipped 1 of 12 images" in cli("make-lmdb", "images", "db", "--skip-bad").err
    assert len(open_records("db")) == 11


def test_a_cut_database_is_an_error(cli, listed):
    cli("make-lmdb", "images", "db", "--raw")
    Path("db/data.mdb").write_bytes(Path("db/data.mdb").read_bytes()[:-8192])
    assert "cut short" in cli("mean", "db", code=1).err


def test_a_database_opens_though_its_lock_file_has_the_inode_that_an_open_ones_had(cli, listed):
    """As happens when one that Caffe has used is deleted, and made again."""
    for name in ("old", "new"):
        cli("make-lmdb", "images", name)
    Path("old/lock.mdb").touch()
    old = open_records("old")
    Path("old/lock.mdb").rename("new/lock.mdb")
    assert open_records("new").record(0) == old.record(0)
    assert sorted(file.name for file in Path("old").iterdir()) == ["caffe_repro.json", "data.mdb"]


def test_processes_make_the_same_database_and_name_a_bad_image(cli, listed, monkeypatch):
    cli("make-lmdb", "images", "threads", "--raw")
    monkeypatch.setattr(conversion, "_FEWEST_FOR_PROCESSES", 1)
    monkeypatch.setattr(conversion, "ordered_map", None)
    cli("make-lmdb", "images", "processes", "--raw")
    assert contents("processes") == contents("threads")
    Path("long.txt").write_text(f"{listed[0]} 0\n" * 17 + "absent.png 1\n")
    assert 'long.txt:18: image "absent.png"' in cli("make-lmdb", "long.txt", "db", code=1).err
    assert not Path("db").exists()


def test_memory_does_not_grow_with_the_pixels(cli):
    cv2.imwrite("big.bmp", picture(0, 0, 600, 600))
    peaks = []
    for count in (120, 360):
        Path("list.txt").write_text("big.bmp 0\n" * count)
        tracemalloc.start()
        cli("make-lmdb", "list.txt", f"db{count}", "--workers", 1)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.3 * peaks[0]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_worker_processes_read_a_database_that_is_open_here(cli, listed, method):
    cli("make-lmdb", "images", "db")
    database = open_records("db")
    expected = [database.record(index) for index in range(12)]
    assert pickle.loads(pickle.dumps(database)).record(3) == expected[3]
    with multiprocessing.get_context(method).Pool(2) as pool:
        assert pool.map(database.record, range(12)) == expected
