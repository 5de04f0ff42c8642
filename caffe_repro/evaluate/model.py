"""A trained net cut down to one blob, with the way its images are prepared."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch

from caffe_repro.data.augment import Augmenter
from caffe_repro.data.imagenet import imagenet_class_names
from caffe_repro.data.images import Color
from caffe_repro.data.records import Records
from caffe_repro.data.transform import Transform
from caffe_repro.errors import CaffeReproError, StrPath, did_you_mean, some_of
from caffe_repro.evaluate.convolutional import convolutional
from caffe_repro.evaluate.padding import DenseNet
from caffe_repro.evaluate.preprocessing import Preprocessing, transform_for
from caffe_repro.fast.module import FastNet
from caffe_repro.fast.precision import Precision
from caffe_repro.graph.ir import Graph, Node, Value
from caffe_repro.graph.rewrite import pruned
from caffe_repro.net.matching import match_weights
from caffe_repro.net.plan import plan_net
from caffe_repro.net.reading import read_graph
from caffe_repro.net.recognition import is_released_vgg, vgg_config_of
from caffe_repro.proto import schema
from caffe_repro.proto.positions import MissingFileError
from caffe_repro.proto.schema import Shape, format_shape
from caffe_repro.proto.weights import read_weights
from caffe_repro.vgg import paper

_SCORE_READERS = ("Softmax", "SoftmaxWithLoss", "Accuracy")
_CROPS_OF_256 = range(224, 228)  # the AlexNet family's, all cut from a side of 256


@dataclass(eq=False)
class Model:
    net: FastNet
    transform: Transform
    gives_posteriors: bool  # its output is class scores, to which softmax is applied
    is_vgg: bool
    reads_database: bool  # the file has its own Data layer

    @property
    def input_shape(self) -> Shape:
        """Channels, height and width."""
        (value,) = self.net.plan.inputs.values()
        return self.net.plan.shapes[value][1:]

    @property
    def color(self) -> Color:
        return "gray" if self.input_shape[0] == 1 else "color"

    @property
    def output_shape(self) -> Shape:
        return self.net.plan.shapes[self.net.plan.graph.outputs[0]][1:]

    @property
    def default_scale(self) -> int | None:
        """The paper's single Q. None means that images are warped to the size that the net expects."""
        _, height, width = self.input_shape
        if sides := self.transform.short_sides:
            return (sides[0] + sides[-1]) // 2
        if self.transform.warp or self.transform.mean_image is not None or height != width:
            return None
        if height in _CROPS_OF_256:
            return paper.SCALE
        return paper.scaled(paper.SCALE, height) if self.is_vgg or self.transform.crop else None

    @property
    def warp_size(self) -> Shape:
        mean = self.transform.mean_image
        return self.transform.warp or (self.input_shape[1:] if mean is None else mean.shape[:2])

    @cached_property
    def augment(self) -> Augmenter:
        return Augmenter(self.transform, self.net.device)

    @cached_property
    def dense_net(self) -> DenseNet:
        plan, shared = convolutional(self.net)
        return DenseNet(plan, shared=shared, device=self.net.device, precision=self.net.precision)

    def error(self, problem: str, hint: str | None = None) -> CaffeReproError:
        return CaffeReproError(problem, self.net.plan.graph.origin.path, hint)


def load_model(
    net: StrPath,
    weights: StrPath,
    device: torch.device,
    precision: Precision = "fp32",
    preprocessing: Preprocessing = Preprocessing(),  # noqa: B008 - it is frozen
    blob: str | None = None,
    data: Records | None = None,
) -> Model:
    """Without `blob`, the model gives class posteriors. `net` may be a deploy net or a training net.

    A training net that leaves its input's shape to its data takes that of `data`, if its own is absent.
    """
    whole = read_graph(net)
    if blob is not None and blob not in whole.blobs:
        raise CaffeReproError(f'the net has no blob "{blob}"', net, did_you_mean(blob, whole.blobs))
    graph = pruned(whole, [_class_scores(whole) if blob is None else whole.blobs[blob]])
    source, image = _image_input(graph)
    transform = transform_for(whole, source, preprocessing)
    try:
        shape = plan_net(pruned(graph, [image])).shapes[image]
    except MissingFileError:
        if data is None:
            raise
        height, width, channels = data.read(0, transform.color)[0].shape
        shape = (1, channels, height, width)
    if len(shape) != 4 or shape[1] not in (1, 3):
        raise source.origin.error(f"its input is {format_shape(shape)}, which is not a batch of images")
    if len(transform.mean_pixel) not in (0, 1, shape[1]):
        raise source.origin.error(f"its input has {shape[1]} channels, but the mean has {len(transform.mean_pixel)}")

    definition = schema.LayerParameter(
        name=source.name, type="Input", input_param={"shape": [{"dim": (1, *shape[1:])}]}
    )
    as_input = replace(source, definition=definition, tops=(image,))
    plan = plan_net(replace(graph, nodes=tuple(as_input if node is source else node for node in graph.nodes)))
    built = FastNet(plan, match_weights(plan, [read_weights(weights)]), device=device, precision=precision)
    if not built.class_names and blob is None and is_released_vgg(whole):
        built.class_names = imagenet_class_names()
    model = Model(
        built.requires_grad_(False), transform, blob is None, bool(vgg_config_of(whole)), source.type == "Data"
    )
    if blob is None and any(side > 1 for side in model.output_shape[1:]):
        raise model.error(f"its scores are {format_shape(model.output_shape)} per image, not one per class")
    return model


def _class_scores(graph: Graph) -> Value:
    """What the last softmax reads; in a net with none, its only output."""
    for type_name in _SCORE_READERS:
        if readers := [node for node in graph.nodes if node.type == type_name]:
            return readers[-1].bottoms[0]
    if len(graph.outputs) != 1:
        names = some_of(output.name for output in graph.outputs)
        raise graph.origin.error(f"it has no softmax and several outputs ({names}), so its class scores are unknown")
    return graph.outputs[0]


def _image_input(graph: Graph) -> tuple[Node, Value]:
    sources = [node for node in graph.nodes if not node.bottoms and node.type != "Parameter"]
    used = [(node, top) for node in sources for top in node.tops if graph.readers[top] or top in graph.outputs]
    if len(used) != 1:
        raise graph.origin.error(
            f"it needs these inputs, and only an image is at hand: {some_of(t.name for _, t in used)}"
        )
    return used[0]
