"""The paper's training recipe as a solver file."""

import math

from caffe_repro.vgg import paper
from caffe_repro.vgg.nets import EXTENSION_NOTE, quoted
from caffe_repro.vgg.variant import Variant

_GUARD = """
# Ours, not the paper's. From Glorot's initialisation, on raw 0-255 pixels, the first steps
# at this rate can diverge. Delete this line when you start from trained weights.
clip_gradients: 10
"""


def solver_text(variant: Variant) -> str:
    return f"""\
# The paper's training recipe for VGG net {variant.config}.
{EXTENSION_NOTE}\
net: {quoted(f"{variant.stem}.prototxt")}

type: "SGD"
base_lr: 0.01
momentum: 0.9
weight_decay: 0.0005
{_GUARD if variant.chosen_init == "glorot" else ""}
# The paper divides the rate by 10 when validation accuracy stops improving, three times.
# Stock Caffe cannot, and falls back on fixed steps.
#@ plateau {{ patience_epochs: 5 min_gain: 0.001 max_drops: 3 }}
gamma: 0.1
lr_policy: "step"
stepsize: 100000
max_iter: {paper.ITERATIONS}

# Stock Caffe falls back on counts that suit ImageNet.
#@ test_each_epoch: true
test_interval: 5000
test_iter: {math.ceil(paper.VALIDATION_IMAGES / variant.test_batch_size)}
test_initialization: false

display: 20
average_loss: 20
snapshot: 25000
snapshot_prefix: "{variant.stem}"

# bf16 arithmetic with fp32 master weights, on GPUs that have it.
#@ gpu_precision: "bf16"
"""
