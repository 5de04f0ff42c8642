import sys
from pathlib import Path

import pytest

from tests.support.training import write_data, write_initial_weights, write_net, write_solver

DEPLOY = """name: "branched" force_backward: true
input: "data" input_shape { dim: 4 dim: 3 dim: 16 dim: 16 }
layer { name: "conv1" type: "Convolution" bottom: "data" top: "conv1"
  convolution_param { num_output: 4 kernel_size: 3 pad: 1 } }
layer { name: "relu1" type: "ReLU" bottom: "conv1" top: "conv1" }
layer { name: "norm1" type: "LRN" bottom: "conv1" top: "norm1" lrn_param { local_size: 3 alpha: 0.01 } }
layer { name: "pool1" type: "Pooling" bottom: "norm1" top: "pool1" pooling_param { kernel_size: 3 stride: 2 } }
layer { name: "left" type: "Convolution" bottom: "pool1" top: "left"
  convolution_param { num_output: 2 kernel_size: 1 } }
layer { name: "right" type: "Convolution" bottom: "pool1" top: "right"
  convolution_param { num_output: 3 kernel_size: 3 pad: 1 } }
layer { name: "relu2" type: "ReLU" bottom: "right" top: "right" relu_param { negative_slope: 0.1 } }
layer { name: "mixed" type: "Concat" bottom: "left" bottom: "right" top: "mixed" }
layer { name: "fc6" type: "InnerProduct" bottom: "mixed" top: "fc6" inner_product_param { num_output: 8 } }
layer { name: "relu6" type: "ReLU" bottom: "fc6" top: "fc6" }
layer { name: "drop6" type: "Dropout" bottom: "fc6" top: "fc6" }
layer { name: "fc7" type: "InnerProduct" bottom: "fc6" top: "fc7" inner_product_param { num_output: 5 } }
layer { name: "prob" type: "Softmax" bottom: "fc7" top: "prob" }
"""


@pytest.fixture(autouse=True)
def _files_and_imports(_in_a_scratch_folder):
    write_data()
    write_net()
    write_solver()
    write_initial_weights()
    Path("deploy.prototxt").write_text(DEPLOY)
    write_initial_weights("deploy.caffemodel", "deploy.prototxt", "TEST")
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] in ("caffe", "my_layers")]:
        del sys.modules[name]
