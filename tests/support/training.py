"""A small smooth net, its data and its solver, written into the current folder."""

from pathlib import Path

import numpy as np

from caffe_repro import load_net
from caffe_repro.data.conversion import Conversion, make_lmdb
from caffe_repro.data.opening import open_image_files
from caffe_repro.proto.weights import read_weights
from tests.support.images import write_tree

NET = """name: "smooth"
layer {
  name: "data" type: "Data" top: "data" top: "label" include { phase: TRAIN }
  transform_param {
    mean_value: 120 scale: 0.02
    TRANSFORM
  }
  data_param {
    source: "train_lmdb" backend: LMDB batch_size: 6
    SOURCE
  }
}
layer {
  name: "data" type: "Data" top: "data" top: "label" include { phase: TEST }
  transform_param { mean_value: 120 scale: 0.02 TEST_CROP }
  data_param { source: "val_lmdb" backend: LMDB batch_size: 4 }
}
layer {
  name: "conv1" type: "Convolution" bottom: "data" top: "conv1"
  param { lr_mult: 1 } param { lr_mult: 2 decay_mult: 0 }
  convolution_param { num_output: 3 kernel_size: 3 weight_filler { type: "xavier" } }
}
layer { name: "tanh1" type: "TanH" bottom: "conv1" top: "conv1" }
layer {
  name: "pool1" type: "Pooling" bottom: "conv1" top: "pool1"
  pooling_param { pool: AVE kernel_size: 4 stride: 4 }
}
EXTRA
layer {
  name: "fc" type: "InnerProduct" bottom: "pool1" top: "fc"
  inner_product_param { num_output: 4 weight_filler { type: "xavier" } }
}
layer { name: "accuracy" type: "Accuracy" bottom: "fc" bottom: "label" top: "accuracy" }
layer { name: "loss" type: "SoftmaxWithLoss" bottom: "fc" bottom: "label" top: "loss" }
"""

DROPOUT = 'layer { name: "drop" type: "Dropout" bottom: "pool1" top: "pool1" }'
AUGMENTATION = """crop_size: 12 mirror: true
    #@ short_side: 14 max_short_side: 20
    #@ color_shift { eigenvalue: [50, 5, 1] eigenvector: [0.6, 0.6, 0.5, 0.7, 0, -0.7, 0.4, -0.8, 0.4] }"""

SOLVER = {
    "net": '"net.prototxt"',
    "base_lr": 0.01,
    "momentum": 0.9,
    "weight_decay": 0.004,
    "lr_policy": '"fixed"',
    "max_iter": 50,
    "snapshot_prefix": '"run"',
    "random_seed": 1,
    "solver_mode": "CPU",
}


def write_data(per_class=10):
    for split, count, seed in (("train", per_class, 0), ("val", 5, 1)):
        tree = write_tree(Path(split), count, seed=seed)
        make_lmdb(open_image_files(tree), Path(f"{split}_lmdb"), Conversion(raw=True))


def write_net(augmented=False, extra="", path="net.prototxt"):
    text = NET.replace("TRANSFORM", AUGMENTATION if augmented else "").replace("EXTRA", extra)
    text = text.replace("SOURCE", "#@ shuffle: true global_batch: true" if augmented else "")
    Path(path).write_text(text.replace("TEST_CROP", "crop_size: 12" if augmented else ""))


def write_solver(path="solver.prototxt", extra="", **changes):
    """A value of None leaves the field out."""
    fields = (f"{name}: {value}" for name, value in (SOLVER | changes).items() if value is not None)
    Path(path).write_text("\n".join([*fields, extra, ""]))


def write_initial_weights(path="initial.caffemodel", net="net.prototxt", phase="TRAIN", gain=1.0):
    """From numpy's generator, so that recordings of Caffe stay valid for any version of torch."""
    built, random = load_net(net, phase=phase), np.random.default_rng(0)
    spreads = [gain * (p.numel() / len(p)) ** -0.5 if p.ndim > 1 else 0.1 for p in built.param_list]
    built.assign({i: np.float32(random.normal(0, spreads[i], p.shape)) for i, p in enumerate(built.param_list)})
    built.save(path)


def weights_in(path):
    return np.concatenate([blob.values.ravel() for layer in read_weights(path).layers for blob in layer.blobs])
