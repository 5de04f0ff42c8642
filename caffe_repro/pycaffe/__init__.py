"""pycaffe's interface, for existing scripts: `import caffe_repro.pycaffe as caffe`."""

from caffe_repro.layers.host_blobs import TEST, TRAIN
from caffe_repro.layers.host_blobs import HostLayer as Layer
from caffe_repro.pycaffe import alias, io, net_spec, proto
from caffe_repro.pycaffe.classifier import Classifier
from caffe_repro.pycaffe.net import Net
from caffe_repro.pycaffe.net_spec import NetSpec, layers, params, to_proto
from caffe_repro.pycaffe.runtime import (
    init_log,
    layer_type_list,
    log,
    set_device,
    set_mode_cpu,
    set_mode_gpu,
    set_random_seed,
)
from caffe_repro.pycaffe.solver import (
    AdaDeltaSolver,
    AdaGradSolver,
    AdamSolver,
    NesterovSolver,
    RMSPropSolver,
    SGDSolver,
    Solver,
    get_solver,
)

__version__ = "1.0.0"  # of the interface, which is what scripts check
__all__ = [
    "TEST",
    "TRAIN",
    "AdaDeltaSolver",
    "AdaGradSolver",
    "AdamSolver",
    "Classifier",
    "Layer",
    "NesterovSolver",
    "Net",
    "NetSpec",
    "RMSPropSolver",
    "SGDSolver",
    "Solver",
    "get_solver",
    "init_log",
    "io",
    "layer_type_list",
    "layers",
    "log",
    "net_spec",
    "params",
    "proto",
    "set_device",
    "set_mode_cpu",
    "set_mode_gpu",
    "set_random_seed",
    "to_proto",
]

alias.answer_to_caffe()
