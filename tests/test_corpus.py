"""Published nets and trained models.

To run every net in Caffe, not a sample: WHOLE_CORPUS=1 pytest tests/test_corpus.py
"""

import json
import os
import tarfile

import cv2
import numpy as np
import pytest

from caffe_repro import load_net
from caffe_repro.net.reading import read_graph, read_plan
from caffe_repro.proto.blobs import read_blob_file
from caffe_repro.verify.layers import Trial, verify_layers
from tests.support.oracle import relative_error

# For the nets that read data, the shape of one sample.
SAMPLES = {
    "cifar10_sigmoid_bn_train_test": (3, 32, 32),
    "flickr_style_train_val": (3, 227, 227),
    "googlenet_train_val": (3, 224, 224),
    "hdf5_nonlinear_train_val": (4,),
    "lenet_train_test": (1, 28, 28),
    "lenet_train_v0": (1, 28, 28),
    "mnist_autoencoder": (1, 28, 28),
    "mnist_siamese_train_test": (2, 28, 28),
    "nin_imagenet_train_val": (3, 224, 224),
}
STAGES = ("test-on-test",)  # the autoencoder's TEST net needs one
QUICK = {
    "cifar10_sigmoid_bn_train_test": {},
    "hed": {"data": (1, 3, 48, 40)},
    "lenet_v0": {},
    "mnist_siamese_train_test": {},
    "mobilenet_v2": {"data": (1, 3, 40, 40)},
    "vanilla_cnn_landmarks": {},
}
# The mean and the scale of each trained model's pixels.
TRAINED = {
    "cifar10_quick_v1": (120, 1),
    "lenet_v1": (0, 1 / 256),
    "mtcnn_pnet": (127.5, 1 / 128),
    "mtcnn_rnet": (127.5, 1 / 128),
    "wechat_sr": (0, 1 / 255),
}


def nets_in(shared):
    return sorted((shared / "corpus" / "nets").glob("*.prototxt"))


def stand_ins(path, phase):
    if path.stem not in SAMPLES:
        return {}
    tops = read_graph(path, phase, STAGES).nodes[0].definition.top
    return dict(zip(tops, [(4, *SAMPLES[path.stem]), (4,)], strict=False))


def test_shapes_and_counts(shared):
    for path in nets_in(shared):
        if path.stem in SAMPLES:
            for phase in ("TRAIN", "TEST"):
                assert read_plan(path, phase, STAGES, input_shapes=stand_ins(path, phase)).param_count, path.name
            continue
        plan = read_plan(path)
        assert json.loads(path.with_suffix(".expected.json").read_text()) == {
            "blobs": {name: list(plan.shapes[value]) for name, value in plan.graph.blobs.items()},
            "params": {p.node.name: [list(spec.shape) for spec in p.specs] for p in plan.layers if p.specs},
            "param_count": plan.param_count,
        }, path.name


def assert_within_tolerance(comparison):
    assert comparison.first_divergence is None
    assert comparison.worst("end to end") < 1e-4, comparison.net


@pytest.mark.parametrize("name", QUICK)
def test_random_weights(caffe, shared, name):
    path = shared / "corpus" / "nets" / f"{name}.prototxt"
    phase = "TRAIN" if name in SAMPLES else "TEST"
    assert_within_tolerance(
        verify_layers(path, None, "caffe", Trial(phase, shapes=QUICK[name] or stand_ins(path, phase)))
    )


@pytest.mark.skipif(not os.environ.get("WHOLE_CORPUS"), reason="is slow: set WHOLE_CORPUS=1")
def test_every_net_with_random_weights(caffe, shared):
    for path in nets_in(shared):
        shapes = stand_ins(path, "TEST") or {"dilation10_cityscapes": {"data": (1, 3, 388, 388)}}.get(path.stem, {})
        batch_size = None if shapes or path.stem == "lrcn_caption" else 1
        trial = Trial(stages=STAGES, shapes=shapes, batch_size=batch_size)
        assert_within_tolerance(verify_layers(path, None, "caffe", trial))


def photographs(shared, count):
    with tarfile.open(shared / "data" / "imagenet-100.tar") as archive:
        members = sorted((m for m in archive if m.name.lower().endswith((".jpeg", ".jpg"))), key=lambda m: m.name)
        files = [np.frombuffer(archive.extractfile(member).read(), np.uint8) for member in members[:count]]
    return [cv2.imdecode(file, cv2.IMREAD_COLOR) for file in files]


@pytest.mark.parametrize("name", TRAINED)
def test_trained_models_on_photographs(caffe, shared, name):
    net_path, weights = (shared / "corpus" / "trained" / f"{name}{suffix}" for suffix in (".prototxt", ".caffemodel"))
    net, (mean, scale) = load_net(net_path, weights), TRAINED[name]
    _, channels, *sides = net.plan.shapes[net.plan.inputs["data"]]
    height, width = (min(side, 48) for side in sides)  # the super-resolution net takes any size
    images = np.stack([cv2.resize(image, (width, height))[..., :channels] for image in photographs(shared, 3)])
    data = ((images.transpose(0, 3, 1, 2) - np.float32(mean)) * scale).astype(np.float32)
    assert_within_tolerance(verify_layers(net_path, weights, "caffe", Trial(inputs={"data": data})))

    np.save("data.npy", data)
    theirs = caffe.script(f"""
        net, data = caffe.Net("{net_path}", caffe.TEST, weights="{weights}"), np.load("data.npy")
        net.blobs["data"].reshape(*data.shape)
        out.update(net.forward(data=data))
    """)
    ours = net(data)
    assert ours.keys() == theirs.keys()
    assert max(relative_error(ours[output], theirs[output]) for output in ours) < 1e-4


def test_the_published_mean_image(caffe, shared):
    path = shared / "corpus" / "trained" / "places365_mean.binaryproto"
    theirs = caffe.script(f"""
        blob = caffe.proto.caffe_pb2.BlobProto.FromString(open("{path}", "rb").read())
        out["mean"] = caffe.io.blobproto_to_array(blob)
    """)
    np.testing.assert_array_equal(read_blob_file(path), theirs["mean"])
