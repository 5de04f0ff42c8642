import json
import re
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

from caffe_repro import load_net
from caffe_repro.data.image_files import ImageFiles
from caffe_repro.data.opening import open_records
from caffe_repro.evaluate.engine import Tuning, run_passes
from caffe_repro.evaluate.error_rates import ErrorRate, error_rate
from caffe_repro.evaluate.model import load_model
from caffe_repro.evaluate.views import Pass
from caffe_repro.fast.world import World
from caffe_repro.net.reading import read_graph
from caffe_repro.net.recognition import is_released_vgg
from caffe_repro.proto.prototxt import parse_net
from caffe_repro.vgg.paper import MEAN_PIXEL
from tests.support.images import write_tree
from tests.support.oracle import relative_error
from tests.support.processes import torchrun

C = ("vgg_c_deploy.prototxt", "vgg_c.caffemodel")
SCALES = (70, 101)

PROTOCOL_IN_CAFFE = """
    crops = caffe.Net("vgg_c_deploy.prototxt", "vgg_c.caffemodel", caffe.TEST)
    dense = caffe.Net("convolutional.prototxt", caffe.TEST)
    for name, blobs in crops.params.items():
        for source, target in zip(blobs, dense.params[name]):
            target.data.flat = source.data.flat

    def run(net, batch):
        net.blobs["data"].reshape(*np.shape(batch))
        net.blobs["data"].data[...] = batch
        net.forward()
        return net.blobs["fc8"].data.astype(float)

    def softmax(x):
        e = np.exp(x - x.max(1, keepdims=True))
        return e / e.sum(1, keepdims=True)

    resized = np.load("resized.npz")
    rows = {"dense": [], "multi-crop": [], "center": []}
    for number in range(len(resized.files)):
        x = (resized["arr_%d" % number] - np.float32([103.939, 116.779, 123.68])).transpose(2, 0, 1)
        rows["dense"].append(softmax(run(dense, [x, x[..., ::-1]]).mean((2, 3))).mean(0))
        tops, lefts = (np.linspace(0, side - 64, 5).astype(int) for side in x.shape[1:])
        grid = [x[:, t : t + 64, l : l + 64] for t in tops for l in lefts]
        rows["multi-crop"].append(softmax(run(crops, grid + [crop[..., ::-1] for crop in grid])).mean(0))
        rows["center"].append(softmax(run(crops, [grid[12]]))[0])
    out = {method: np.reshape(found, (5, 2, -1)).mean(1) for method, found in rows.items()}
"""


def rescaled(index, side):
    image = cv2.imread(f"{index}.png")
    factor = side / min(image.shape[:2])
    return cv2.resize(image, (round(image.shape[1] * factor), round(image.shape[0] * factor)))


def test_every_method_is_the_protocol_carried_out_in_caffe(posteriors, from_caffe):
    def in_caffe(caffe):
        text = Path(C[0]).read_text().replace("InnerProduct", "Convolution")
        for kernel in (2, 1, 1):
            text = text.replace("inner_product_param {", f"convolution_param {{ kernel_size: {kernel}", 1)
        Path("convolutional.prototxt").write_text(text)
        np.savez("resized.npz", *(rescaled(index, side) for index in range(5) for side in SCALES))
        return caffe.script(PROTOCOL_IN_CAFFE)

    theirs = from_caffe("test_protocol", in_caffe)
    theirs["both"] = (theirs["dense"] + theirs["multi-crop"]) / 2
    assert relative_error(theirs["dense"], theirs["multi-crop"]) > 1e-2
    errors = {m: relative_error(posteriors("--method", m, "--scales", "70,101"), theirs[m]) for m in theirs}
    print(errors)
    assert max(errors.values()) < 1e-4


def test_the_default_is_dense_at_the_papers_single_scale(posteriors):
    assert np.array_equal(posteriors(), posteriors("--method", "dense", "--scales", 80))


def test_an_ensemble_is_the_mean_of_its_members_at_their_own_scales(posteriors):
    alone = posteriors("--scales", "64,96,128"), posteriors("--scales", 75, nets=["vgg_a_lrn"])
    together = posteriors("--scales", "64,96,128", "--scales", 75, nets=["vgg_c", "vgg_a_lrn"])
    assert relative_error(together, np.mean(alone, axis=0)) < 1e-5


@pytest.mark.parametrize("batch_size", [1, 7])
def test_the_batch_size_changes_nothing(posteriors, batch_size):
    found = posteriors("--method", "both", "--batch-size", batch_size)
    assert relative_error(found, posteriors("--method", "both")) < 1e-5
    assert np.allclose(found.sum(1), 1, atol=1e-5)


def test_a_database_a_list_and_a_training_file_agree(posteriors, cli):
    cli("make-lmdb", "list.txt", "db", "--no-shuffle")
    expected = posteriors()
    assert np.array_equal(posteriors(data="db"), expected)
    cli("evaluate", "vgg_c.prototxt", C[1], "--data", "db", "--scores", "scores.npy")
    assert np.array_equal(np.load("scores.npy"), expected)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("net", ["vgg_c", "vgg_a_lrn"])
def test_padding_does_not_leak_even_for_a_panorama_and_a_thumbnail(net, device):
    for name, size in (("0.png", (800, 40)), ("1.png", (30, 23))):
        cv2.imwrite(name, cv2.resize(cv2.imread(name), size))
    world = World(torch.device(device))
    model = load_model(f"{net}_deploy.prototxt", f"{net}.caffemodel", world.device)
    passes, shapes = [Pass(model, "dense", scale) for scale in (65, 70, 75)], []
    compute = model.dense_net.compute
    model.dense_net.compute = lambda inputs, wanted: shapes.append(inputs["data"].shape) or compute(inputs, wanted)

    (padded,), _ = run_passes(open_records("list.txt"), passes, world, Tuning(pad=True))
    assert all(height % 32 == width % 32 == 0 for _, _, height, width in shapes)
    (exact,), _ = run_passes(open_records("list.txt"), passes, world, Tuning(pad=False))
    assert relative_error(padded, exact) < 1e-5


def test_each_image_is_decoded_once(posteriors, monkeypatch):
    reads, read = [], ImageFiles.read
    monkeypatch.setattr(ImageFiles, "read", lambda self, index, color: reads.append(index) or read(self, index, color))
    posteriors("--method", "both", "--scales", "70,80", nets=["vgg_c", "vgg_a_lrn"])
    assert sorted(reads) == list(range(5))


def test_shards_under_torchrun_give_the_same_rows(posteriors):
    done = torchrun(2, "evaluate", *C, "--data", "list.txt", "--scores", "sharded.npy", "--json", "--device", "cpu")
    assert json.loads(done.stdout)["images"] == 5
    assert relative_error(np.load("sharded.npy"), posteriors()) < 1e-5


def test_errors_and_their_intervals(posteriors, cli):
    ranks = (-posteriors()).argsort(1).argsort(1)[range(5), range(5)]
    result = json.loads(cli("evaluate", *C, "--data", "list.txt", "--json").out)
    assert (result["top1_error"], result["top5_error"]) == ((ranks >= 1).mean(), (ranks >= 5).mean())
    assert np.allclose(ErrorRate(18, 100).interval, (0.1170, 0.2667), atol=1e-4)
    assert error_rate(np.full((3, 4), 0.25, np.float32), np.arange(3), 1).rate == 1


def test_preprocessing_is_never_guessed(posteriors, cli):
    expected = posteriors("--scales", 70)
    assert np.array_equal(posteriors("--scales", 70, "--preprocess", "none"), expected)
    Path(C[0]).write_text(re.sub("#@.*", "", Path(C[0]).read_text()))
    assert "--preprocess vgg" in cli("evaluate", *C, "--data", "list.txt", code=1).err
    assert np.array_equal(posteriors("--scales", 70, "--preprocess", "vgg"), expected)
    assert np.array_equal(posteriors("--scales", 70, "--mean", "103.939,116.779,123.68"), expected)
    assert not np.allclose(posteriors("--scales", 70, "--preprocess", "none"), expected)


def test_only_the_authors_own_classifier_is_recognised(shared):
    released = (shared / "corpus/nets/vgg16.prototxt").read_text()
    tuned = released.replace("num_output: 1000", "num_output: 2")
    assert [is_released_vgg(read_graph(parse_net(text))) for text in (released, tuned)] == [True, False]


@pytest.mark.parametrize("data", ["tree", "db"])
def test_some_of_an_unnamed_models_classes_need_names(cli, data):
    cli("make-lmdb", write_tree(Path("tree"), per_class=1, classes=("c", "h")), "db")
    run = ("evaluate", *C, "--data", data, "--json")
    assert "--labels FILE" in cli(*run, code=1).err
    Path("names.txt").write_text("\n".join("abcdefgh"))
    assert json.loads(cli(*run, "--labels", "names.txt").out)["images"] == 2


def test_classify_names_classes_and_draws_the_map(posteriors, cli):
    Path("names.txt").write_text("\n".join("abcdefgh"))
    options = ("--labels", "names.txt", "--top", 2, "--score-map", "map.png", "--json")
    (found,), expected = json.loads(cli("classify", *C, "1.png", *options).out), posteriors()[1]
    assert [entry["name"] for entry in found["top"]] == ["abcdefgh"[label] for label in (-expected).argsort()[:2]]
    assert np.isclose(found["top"][0]["probability"], expected.max())
    assert cv2.imread("map.png").shape == (135, 160, 3)


def test_features_of_any_blob(cli):
    cli("features", *C, "0.png", "2.png", "--blob", "pool3", "--out", "pool3.npy")
    crop = (rescaled(2, 80)[8:72, 8:72] - np.float32(MEAN_PIXEL)).transpose(2, 0, 1)
    assert relative_error(np.load("pool3.npy")[1], load_net(*C).blobs(crop[None])["pool3"][0]) < 1e-5


def test_the_papers_descriptor(cli):
    """At Q equal to the crop, a square image has one position, so the plain net gives its value."""
    image = torch.tensor(rescaled(2, 64) - np.float32(MEAN_PIXEL)).permute(2, 0, 1)
    at_64 = load_net(*C).blobs(torch.stack([image, image.flip(2)]))["fc7"].mean(0)
    found = {}
    for name, options in {"one": ("64",), "mean": ("64,96",), "joined": ("64,96", "--concatenate")}.items():
        cli("features", *C, "2.png", "--descriptor", "--out", "out.npy", "--scales", *options)
        (found[name],) = np.load("out.npy")
    summed = found["joined"].reshape(2, -1).sum(0)
    assert relative_error(found["one"], at_64 / at_64.norm()) < 1e-5
    assert relative_error(found["mean"], summed / np.linalg.norm(summed)) < 1e-5
