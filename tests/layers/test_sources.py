"""Layers that read or write data."""

from pathlib import Path

import cv2
import h5py
import numpy as np
import pytest
import torch

from caffe_repro import CaffeReproError, load_net
from caffe_repro.data.feed import FeedSetup
from caffe_repro.net.reading import read_plan
from caffe_repro.proto.blobs import write_mean_file
from tests.support.images import picture
from tests.support.oracle import relative_error
from tests.support.small_nets import inputs_text, layer_text, normal


def write_net(text):
    Path("net.prototxt").write_text(text)
    return "net.prototxt"


def batches(text, *requests, phase="TEST", **setup):
    """Each top, over the requests joined."""
    (source,) = read_plan(write_net(text), phase).sources
    feed = source.open_feed(FeedSetup(**{"seed": 0, "device": torch.device("cpu"), "workers": 1, **setup}))
    try:
        return [torch.cat(parts).numpy() for parts in zip(*(feed.request(r)() for r in requests), strict=True)]
    finally:
        feed.close()


def three_batches(caffe):
    return caffe.script("""
        net = caffe.Net("net.prototxt", caffe.TEST)
        passes = [{name: top.copy() for name, top in net.forward().items()} for _ in range(3)]
        out.update({name: np.concatenate([tops[name] for tops in passes]) for name in net.outputs})
    """)


@pytest.fixture
def image_list():
    Path("photos").mkdir()
    for number in range(5):
        cv2.imwrite(f"photos/img_{number} a.png", picture(number, number, 7, 9))
    Path("list.txt").write_text("".join(f"{number} a.png {number}\n" for number in range(5)))
    return 'source: "list.txt" root_folder: "photos/img_" batch_size: 2'


@pytest.mark.parametrize(
    ("name", "options", "transform"),
    [
        ("plain", "", ""),
        ("warped", "new_height: 6 new_width: 5", "crop_size: 4 mean_value: [1, 2, 3] scale: 0.5"),
        ("grey", "is_color: false new_height: 3 new_width: 4", "mean_value: 100"),
        ("mean_file", "", 'crop_size: 4 mean_file: "mean.binaryproto"'),
    ],
)
def test_image_data(from_caffe, image_list, name, options, transform):
    write_mean_file("mean.binaryproto", normal(3, 7, 9))
    options = f"image_data_param {{ {image_list} {options} }} transform_param {{ {transform} }}"
    images, labels = batches(layer_text("ImageData", options, "", "data label"), range(2), range(2, 6))
    theirs = from_caffe(f"image_data_{name}", three_batches)
    assert relative_error(images, theirs["data"]) < 1e-6
    assert labels.tolist() == theirs["label"].tolist()
    assert [*read_plan("net.prototxt").shapes.values()] == [(2, *images.shape[1:]), (2,)]


def test_image_data_shuffles_and_skips(image_list):
    def labels(options, seed):
        text = layer_text("ImageData", f"image_data_param {{ {image_list} {options} }}", "", "data label")
        return batches(text, range(10), seed=seed)[1].tolist()

    shuffled = labels("shuffle: true", 0)
    assert sorted(shuffled[:5]) == sorted(shuffled[5:]) == [0, 1, 2, 3, 4]
    assert shuffled[:5] != shuffled[5:]
    assert {labels("rand_skip: 3", seed)[0] for seed in range(20)} == {0, 1, 2}


def test_data_reads_an_lmdb(from_caffe, image_list, cli):
    Path("whole.txt").write_text("".join(f"photos/img_{number} a.png {number}\n" for number in range(5)))
    cli("make-lmdb", "whole.txt", "db", "--raw", "--no-shuffle")
    options = 'data_param { source: "db" backend: LMDB batch_size: 2 } transform_param { crop_size: 4 }'
    images, labels = batches(layer_text("Data", options, "", "data label"), range(6))
    theirs = from_caffe("data", three_batches)
    np.testing.assert_array_equal(images, theirs["data"])
    np.testing.assert_array_equal(labels, theirs["label"])


def hdf5_net(options=""):
    for name, rows in (("a.h5", range(3)), ("b.h5", range(3, 7))):
        with h5py.File(name, "w") as file:
            file["data"] = np.array([np.full((2, 3), row / 2) for row in rows])
            file["label"] = np.array(rows, np.int32)
            file["extra"] = np.array(rows, np.uint8).reshape(-1, 1)
    Path("files.txt").write_text("a.h5 \n\nb.h5\n")
    return layer_text(
        "HDF5Data", f'hdf5_data_param {{ source: "files.txt" batch_size: 4 {options} }}', "", "data label extra"
    )


def test_hdf5_data(from_caffe):
    ours = batches(hdf5_net(), range(4), range(4, 12))
    theirs = from_caffe("hdf5_data", three_batches)
    for name, top in zip(("data", "label", "extra"), ours, strict=True):
        np.testing.assert_array_equal(top, theirs[name], strict=True)


def test_a_shuffled_hdf5_sample_depends_on_its_number_and_the_seed_alone():
    text = hdf5_net("shuffle: true")
    data, labels, _ = batches(text, range(70))
    np.testing.assert_array_equal(data[:, 0, 0], labels / 2)
    epochs = labels.reshape(10, 7)
    assert (np.sort(epochs) == np.arange(7)).all()
    assert {np.count_nonzero(np.diff(epoch < 3)) for epoch in epochs} == {1}  # file by file, as in Caffe
    assert set(epochs[:, 0] < 3) == {True, False}
    np.testing.assert_array_equal(batches(text, range(40, 70, 3), range(5))[1], [*labels[40::3], *labels[:5]])
    assert batches(text, range(70), seed=1)[1].tolist() != labels.tolist()


@pytest.mark.parametrize(
    ("dataset", "values", "message"),
    [
        ("label", None, 'b.h5: it has no dataset "label"'),
        ("label", [1], "differ in length"),
        ("data", np.zeros((4, 5)), "its rows are 5, "),
        ("label", ["a"] * 4, "not numbers"),
        ("label", [0, 1, 2, 9], "label 9 is outside"),
    ],
)
def test_faulty_hdf5_files(dataset, values, message):
    text = hdf5_net()
    with h5py.File("b.h5", "a") as file:
        del file[dataset]
        if values is not None:
            file[dataset] = values
    with pytest.raises(CaffeReproError, match=message):
        batches(text, range(7), classes=7)


def test_a_missing_hdf5_file_is_named_with_its_line():
    text = hdf5_net()
    Path("b.h5").unlink()
    with pytest.raises(CaffeReproError, match=r'files\.txt:3: HDF5 file "b\.h5" not found'):
        read_plan(write_net(text))


def test_hdf5_output(from_caffe):
    sink = 'layer { name: "out" type: "HDF5Output" bottom: "x" bottom: "y" hdf5_output_param { file_name: "out.h5" } }'
    net = load_net(write_net(inputs_text(x=(2, 3), y=(2,)) + sink))
    inputs = {"x": np.arange(6.0).reshape(2, 3), "y": np.array([7.0, 8.0])}

    def written(caffe):
        caffe.script('caffe.Net("net.prototxt", caffe.TEST).forward(x=np.arange(6).reshape(2, 3), y=np.array([7, 8]))')
        with h5py.File("out.h5") as file:
            return {name: file[name][()] for name in file}

    theirs = from_caffe("hdf5_output", written)
    for _ in range(2):
        net(**inputs)
    with h5py.File("out.h5") as file:
        assert set(file) == set(theirs) == {"data", "label"}
        for name, rows in theirs.items():
            np.testing.assert_array_equal(file[name][()], np.concatenate([rows, rows]), strict=True)


def test_memory_data(from_caffe):
    options = "memory_data_param { batch_size: 2 channels: 1 height: 2 width: 3 } transform_param { scale: 9 }"
    net = load_net(write_net(layer_text("MemoryData", options, "", "data label")))
    script = """
        net = caffe.Net("net.prototxt", caffe.TEST)
        out.update({name + " shape": list(blob.shape) for name, blob in net.blobs.items()})
        net.set_input_arrays(np.ones((2, 1, 2, 3), np.float32), np.ones(2, np.float32))
        out["data"] = net.forward()["data"].copy()
    """
    theirs = from_caffe("memory_data", lambda caffe: caffe.script(script))
    assert all(net.plan.shapes[value] == tuple(theirs[f"{name} shape"]) for name, value in net.plan.inputs.items())
    np.testing.assert_array_equal(net(data=np.ones((2, 1, 2, 3)), label=np.ones(2))["data"], theirs["data"])


def test_window_data_is_refused_only_when_read(from_caffe, image_list):
    Path("photos/img_0 a.png").rename("a.png")
    Path("windows.txt").write_text("# 0\na.png\n3\n7\n9\n2\n1 0.9 0 0 5 5\n0 0.1 2 2 6 6\n")
    text = layer_text(
        "WindowData",
        'window_data_param { source: "windows.txt" batch_size: 4 } transform_param { crop_size: 3 }',
        "",
        "data label",
    )
    plan = read_plan(write_net(text))
    script = 'out.update({k: list(blob.shape) for k, blob in caffe.Net("net.prototxt", caffe.TEST).blobs.items()})'
    theirs = from_caffe("window_data", lambda caffe: caffe.script(script))
    assert {name: plan.shapes[value] for name, value in plan.inputs.items()} == {k: tuple(v) for k, v in theirs.items()}
    with pytest.raises(CaffeReproError, match="make-lmdb"):
        batches(text, range(4))


def test_dummy_data_draws_anew_or_gives_way_to_the_caller():
    net = write_net(
        layer_text("DummyData", 'dummy_data_param { shape { dim: 9 } data_filler { type: "gaussian" } }', "")
    )
    drawing = load_net(net)
    assert not torch.equal(drawing()["y"], drawing()["y"])
    assert load_net(net, input_shapes={"y": (2,)})([1, 2])["y"].tolist() == [1, 2]


def test_infogain_reads_its_matrix_from_a_file():
    matrix, inputs = np.abs(normal(1, 3, 3)), {"x": normal(4, 3), "labels": [0, 2, 1, 2]}
    text = inputs_text(x=(4, 3), labels=(4,), matrix=(3, 3)) + layer_text("InfogainLoss", "", "x labels matrix")
    text += layer_text("InfogainLoss", 'infogain_loss_param { source: "h.binaryproto" }', "x labels", "from_file")
    net = load_net(write_net(text))
    with pytest.raises(CaffeReproError, match="not found"):
        net(**inputs, matrix=matrix[0])
    write_mean_file("h.binaryproto", matrix)
    outputs = net(**inputs, matrix=matrix[0])
    assert outputs["from_file"] == outputs["y"]
