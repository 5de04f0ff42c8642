"""Weight files of every generation, both ways with real Caffe."""

from pathlib import Path

import numpy as np
import pytest

from caffe_repro import CaffeReproError, load_net
from caffe_repro.proto import schema
from tests.support.small_nets import inputs_text, layer_text, normal, seeded_net

TWO = "inner_product_param { num_output: 2 }"
ONE_LAYER = inputs_text(x=(1, 3)) + layer_text("InnerProduct", TWO, tops="fc")
VARIED = (
    inputs_text(x=(1, 2, 3, 3, 3))
    + layer_text("Convolution", "convolution_param { num_output: 2 kernel_size: 3 }", tops="conv")
    + layer_text("InnerProduct", f'{TWO} param {{ name: "tied" }}', "conv", "first")
    + layer_text("BatchNorm", "", "first", "bn")
    + layer_text("ReLU", "", "bn", "relu")
    + layer_text("InnerProduct", f'{TWO} param {{ name: "tied" }}', "relu", "second")
    + layer_text("Scale", "scale_param { num_axes: 0 }", "second", "scalar")
)
WEIGHT, BIAS = normal(2, 3), normal(2, seed=1)


def blobs_of(net):
    return {
        f"{name} {slot}": blob.detach().numpy() for name, blobs in net.params.items() for slot, blob in enumerate(blobs)
    }


def assert_same(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name, blob in ours.items():
        np.testing.assert_array_equal(blob, theirs[name], strict=True)


def loaded_by(caffe, weights):
    return caffe.script(f"""
        net = caffe.Net("net.prototxt", caffe.TEST, weights="{weights}")
        for name, blobs in net.params.items():
            out.update({{"%s %d" % (name, slot): blob.data for slot, blob in enumerate(blobs)}})
    """)


@pytest.mark.parametrize("name", ["ours.caffemodel", "ours.caffemodel.h5"])
def test_caffe_reads_what_we_write(caffe, name):
    Path("net.prototxt").write_text(VARIED)
    net = seeded_net(VARIED)
    net.save(name)
    assert_same(blobs_of(net), loaded_by(caffe, name))


def test_we_read_what_caffe_writes(from_caffe):
    Path("net.prototxt").write_text(VARIED)
    script = """
        net = caffe.Net("net.prototxt", caffe.TEST)
        blobs = {"%s %d" % (name, slot): blob for name, blobs in net.params.items() for slot, blob in enumerate(blobs)}
        for blob in blobs.values():
            blob.data[...] = np.random.standard_normal(tuple(blob.shape))
        out.update({name: blob.data for name, blob in blobs.items()})
        for name, save in (("binary", net.save), ("hdf5", net.save_hdf5)):
            save(name)
            out[name] = np.fromfile(name, np.uint8)
    """
    theirs = from_caffe("weights", lambda caffe: caffe.script(script))
    for content in (theirs.pop("binary"), theirs.pop("hdf5")):
        content.tofile("no_suffix")
        assert_same(blobs_of(load_net("net.prototxt", "no_suffix")), theirs)


def legacy(values, *dims, field="data"):
    return {**dict(zip(("num", "channels", "height", "width"), dims, strict=True)), field: values.ravel()}


def shaped(values, **more):
    return {"shape": {"dim": values.shape}, "data": values.ravel(), **more}


LEGACY = [legacy(WEIGHT, 1, 1, 2, 3), legacy(BIAS, 1, 1, 1, 2)]
GENERATIONS = {
    "v0": {"layers": [{"layer": {"name": "fc", "type": "innerproduct", "blobs": LEGACY}}]},
    "v1": {"layers": [{"name": "other", "type": "RELU"}, {"name": "fc", "type": "INNER_PRODUCT", "blobs": LEGACY}]},
    "legacy_beats_shape": {"layer": [{"name": "fc", "blobs": [{**blob, "shape": {"dim": [9]}} for blob in LEGACY]}]},
    "doubles": {"layer": [{"name": "fc", "blobs": [shaped(0 * b, double_data=b.ravel()) for b in (WEIGHT, BIAS)]}]},
    "with_diffs": {"layer": [{"name": "fc", "blobs": [shaped(b, diff=-b.ravel()) for b in (WEIGHT, BIAS)]}]},
}


def write_model(**fields):
    Path("net.prototxt").write_text(ONE_LAYER)
    Path("old.caffemodel").write_bytes(schema.NetParameter(**fields).SerializeToString())


@pytest.mark.parametrize("generation", GENERATIONS)
def test_generations(from_caffe, generation):
    write_model(**GENERATIONS[generation])
    ours = blobs_of(load_net("net.prototxt", "old.caffemodel"))
    assert_same(ours, {"fc 0": WEIGHT, "fc 1": BIAS})
    assert_same(ours, from_caffe(f"weights_{generation}", lambda caffe: loaded_by(caffe, "old.caffemodel")))


@pytest.mark.parametrize(
    ("blobs", "message"),
    [
        ([legacy(WEIGHT, 2, 3, 1, 1), LEGACY[1]], "its weight is 2x3x1x1, but the net's is 2x3"),
        ([shaped(WEIGHT.T), shaped(BIAS)], "its weight is 3x2"),
        ([shaped(WEIGHT)], "it has 1 blob,"),
        ([], "it has 0 blobs"),
        ([{"shape": {"dim": [2, 3]}, "data": [1]}], "holds 1 value$"),
    ],
)
def test_blobs_that_do_not_fit(blobs, message):
    write_model(layer=[{"name": "fc", "blobs": blobs}])
    with pytest.raises(CaffeReproError, match=message):
        load_net("net.prototxt", "old.caffemodel")


@pytest.mark.parametrize(("name", "message"), [("m.caffemodel", 'layer "fc".*cut short'), ("m.h5", "as an HDF5")])
def test_a_file_cut_short(name, message):
    Path("net.prototxt").write_text(ONE_LAYER)
    seeded_net(ONE_LAYER).save(name)
    Path(name).write_bytes(Path(name).read_bytes()[:-9])
    with pytest.raises(CaffeReproError, match=message):
        load_net("net.prototxt", name)


@pytest.mark.parametrize("name", ["m.caffemodel", "m.h5"])
def test_names_that_caffe_cannot_save_or_load(name):
    text = (
        inputs_text(x=(1, 3)) + layer_text("InnerProduct", TWO, tops="a") + layer_text("InnerProduct", TWO, "a", "a/b")
    )
    text += 'layer { name: "a/b" type: "ReLU" bottom: "a/b" top: "a/b" }'
    Path("net.prototxt").write_text(text)
    net = seeded_net(text)
    net.save(name)
    assert_same(blobs_of(load_net("net.prototxt", name)), blobs_of(net))
