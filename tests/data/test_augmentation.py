from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from caffe_repro.data import sampling
from caffe_repro.data.feed import FeedSetup
from caffe_repro.data.image_feed import ImageFeed
from caffe_repro.data.records import Records
from caffe_repro.data.transform import Transform
from caffe_repro.errors import Location
from caffe_repro.net.reading import read_plan
from caffe_repro.proto.prototxt import parse_net
from caffe_repro.vgg.nets import train_net_text
from caffe_repro.vgg.variant import Variant
from tests.support.images import picture, write_tree

SEEDS = st.integers(0, 2**63 - 1)
UNIFORM = st.floats(0, 1, exclude_max=True)
CPU = FeedSetup(seed=0, device=torch.device("cpu"), workers=2)


class InMemory(Records):
    path = Path("memory")

    def __init__(self, *images):
        self.images = images

    def __len__(self):
        return len(self.images)

    def name(self, index):
        return str(index)

    def label(self, index):
        return index

    def read(self, index, color="color"):
        return self.images[index], index

    def where(self, index):
        return Location(self.path)


def batch(records, transform, numbers, setup=CPU, training=True):
    with closing(ImageFeed(records, transform, setup, training, shuffle=training)) as feed:
        return feed.request(numbers)()


def coordinates(height, width):
    rows, columns = np.indices((height, width), np.uint8)
    return np.dstack([rows, columns, rows])


def the_recipe(**changes):
    return replace(read_plan(parse_net(train_net_text(Variant("A"))), "TRAIN").sources[0].transform, **changes)


@given(st.integers(1, 60), st.integers(1, 60), st.tuples(UNIFORM, UNIFORM, UNIFORM))
def test_the_crop_lies_inside_an_image_whose_shorter_side_is_in_range(height, width, draws):
    transform = Transform(short_sides=range(8, 17), crop=8)
    rescaled = replace(transform, crop=0).cut(coordinates(height, width), draws)[0]
    crop, top, left = transform.cut(coordinates(height, width), draws)
    side = min(rescaled.shape[:2])
    assert 8 <= side <= 16
    assert abs(max(rescaled.shape[:2]) - side * max(height, width) / min(height, width)) <= 0.5
    assert crop.shape == (8, 8, 3)
    assert np.array_equal(crop, rescaled[top : top + 8, left : left + 8])


@given(st.integers(1, 300), st.integers(1, 300), st.sampled_from([1, 3]), st.tuples(UNIFORM, UNIFORM, UNIFORM))
@example(64, 90, 3, (0.25, 0.1, 0.1))  # exactly half, for which OpenCV has other code
@example(71, 71, 1, (0.875, 0.0, 0.0))  # so near to 1 that the corner keeps its size
def test_cropping_before_resizing_changes_no_pixel(height, width, channels, draws):
    image = np.random.default_rng(0).integers(0, 256, (height, width, channels), np.uint8)
    transform = Transform(short_sides=range(16, 80), crop=16)
    crop, top, left = transform.cut(image, draws)
    assert np.array_equal(crop, replace(transform, crop=0).cut(image, draws)[0][top : top + 16, left : left + 16])


def assert_uniform(values, count):
    """Each value's share is within five standard errors."""
    shares = np.bincount(np.asarray(values, int), minlength=count) / len(values)
    assert len(shares) == count
    assert np.abs(shares - 1 / count).max() < 5 * np.sqrt((1 - 1 / count) / count / len(values))


@pytest.mark.parametrize("seed", range(3))
def test_scales_positions_and_flips_are_uniform_and_independent(seed):
    images, _ = batch(InMemory(coordinates(6, 7)), Transform(crop=4, mirror=True), range(6000), replace(CPU, seed=seed))
    tops, lefts = images[:, 0, 0, 0], images[:, 1, 0].amin(1)
    flips = images[:, 1, 0, 0] > images[:, 1, 0, 1]
    assert_uniform((tops * 4 + lefts) * 2 + flips, 3 * 4 * 2)

    jitter, draws = Transform(short_sides=range(4, 9)), sampling.draw(range(3000), seed)
    sides = np.array([len(jitter.cut(coordinates(5, 9), (side, 0, 0))[0]) for side in draws.side])
    assert_uniform((sides - 4) * 2 + draws.flip, 5 * 2)


@pytest.mark.parametrize("seed", range(3))
def test_the_colour_shift_has_alexnets_covariance(seed):
    grey = InMemory(np.full((2, 2, 3), 100, np.uint8))
    transform = the_recipe(short_sides=None, crop=0, mean_pixel=(100,))
    images, _ = batch(grey, transform, range(8000), replace(CPU, seed=seed))
    assert torch.equal(images[..., 0, 0], images[..., 1, 1])

    # AlexNet's formula in its usual terms: RGB, 0-1, eigenvectors as columns.
    values = np.array([0.2175, 0.0188, 0.0045])
    vectors = np.array([[-0.5675, 0.7192, 0.4009], [-0.5808, -0.0045, -0.8140], [-0.5836, -0.6948, 0.4203]])
    alphas = images[..., 0, 0].flip(1).numpy() / 255 @ vectors / values
    assert np.allclose(alphas.T @ alphas / len(alphas), 0.1**2 * np.eye(3), atol=8e-4)
    assert not batch(grey, transform, range(5), training=False)[0].any()


@given(SEEDS, st.integers(1, 50))
def test_each_epoch_is_a_permutation(seed, size):
    epochs = sampling.record_indices(range(3 * size), size, seed).reshape(3, size)
    assert (np.sort(epochs) == np.arange(size)).all()
    assert size < 15 or len({tuple(epoch) for epoch in epochs}) == 3


@given(SEEDS, st.integers(0, 10**9), st.integers(1, 4))
def test_any_number_of_processes_sees_the_same_global_batch(seed, start, processes):
    records, setup = InMemory(*(picture(0, n, 20, 25) for n in range(5))), replace(CPU, seed=seed)
    transform = the_recipe(short_sides=range(10, 21), crop=8)
    whole = batch(records, transform, range(start, start + 7), setup)
    for rank in range(processes):
        share = batch(records, transform, range(start + rank, start + 7, processes), setup)
        assert all(torch.equal(mine, everyones[rank::processes]) for mine, everyones in zip(share, whole, strict=True))


def test_the_mean_image_is_read_at_the_crop_before_the_flip():
    image = picture(0, 0, 9, 11)
    transform = Transform(crop=5, mirror=True, mean_image=image.astype(np.float32) - 4, scale=0.5)
    assert (batch(InMemory(image), transform, range(40))[0] == 2).all()


@pytest.mark.parametrize("mean", ['mean_file: "mean.binaryproto"', "mean_value: [10, 20, 30]"])
@pytest.mark.parametrize("storage", ["--raw", "--no-shuffle"])
def test_test_batches_are_caffes(cli, from_caffe, mean, storage):
    cli("make-lmdb", write_tree(Path("images"), per_class=1, size=(9, 12)), "db", storage)
    cli("mean", "db", "mean.binaryproto")
    Path("net.prototxt").write_text(f"""layer {{ name: "data" type: "Data" top: "data" top: "label"
        transform_param {{ crop_size: 6 scale: 0.25 {mean} }}
        data_param {{ source: "db" backend: LMDB batch_size: 6 }} }}""")
    script = 'net = caffe.Net("net.prototxt", caffe.TEST); out.update(net.forward())'
    theirs = from_caffe(f"data_layer_{mean[:10].strip(':')}{storage}", lambda caffe: caffe.script(script))
    with closing(read_plan("net.prototxt").sources[0].open_feed(CPU)) as feed:
        images, labels = feed.request(range(6))()
    assert np.array_equal(images, theirs["data"])
    assert np.array_equal(labels, theirs["label"])


@pytest.mark.gpu
def test_the_gpu_gives_the_cpus_batches():
    records, transform = (
        InMemory(*(picture(0, n, 20, 25) for n in range(5))),
        the_recipe(short_sides=range(10, 21), crop=8),
    )
    on_gpu = batch(records, transform, range(64), replace(CPU, device=torch.device("cuda", 0)))
    assert all(torch.equal(a.cpu(), b) for a, b in zip(on_gpu, batch(records, transform, range(64)), strict=True))
