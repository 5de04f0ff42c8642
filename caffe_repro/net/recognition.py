"""Tells which of the paper's nets a graph is, by its layers rather than by its name."""

import re

from caffe_repro.graph.ir import Graph
from caffe_repro.vgg import paper
from caffe_repro.vgg.configs import ALL_CONFIGS, FC_WIDTH, LRN, Block

_RELEASED_NAME = re.compile(r"VGG_ILSVRC_(16|19)_layers?")
_BETWEEN_WEIGHTS = {"Bias", "ReLU", "Dropout", "Softmax", "SoftmaxWithLoss", "Accuracy"}


def vgg_config_of(graph: Graph) -> str | None:
    """At any width, crop and number of classes."""
    blocks: list[Block] = [()]
    fully_connected = 0
    for node in graph.nodes:
        if node.type == "Convolution" and not fully_connected:
            blocks[-1] += tuple(node.definition.convolution_param.kernel_size[:1]) or (0,)
        elif node.type == "LRN":
            blocks[-1] += (LRN,)
        elif node.type == "Pooling":
            blocks.append(())
        elif node.type == "InnerProduct":
            fully_connected += 1
        elif node.bottoms and node.type not in _BETWEEN_WEIGHTS:
            return None
    matches = (config for config, wanted in ALL_CONFIGS.items() if [*wanted, ()] == blocks)
    return next(matches, None) if fully_connected == 3 else None


def is_released_vgg(graph: Graph) -> bool:
    """The authors' own deploy files, whose preprocessing is known although they do not state it."""
    widths = {node.name: node.definition.inner_product_param.num_output for node in graph.nodes}
    has_their_classifier = (widths.get("fc7"), widths.get("fc8")) == (
        FC_WIDTH,
        paper.CLASSES,
    )  # fine-tuned nets keep the name
    return bool(_RELEASED_NAME.fullmatch(graph.name)) and has_their_classifier and vgg_config_of(graph) in ("D", "E")
