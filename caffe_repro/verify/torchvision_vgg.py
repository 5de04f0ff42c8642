"""A dump made by torchvision's VGG. Only the widths and weights come from the net that is being checked."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from caffe_repro.errors import CaffeReproError, some_of
from caffe_repro.graph.ir import Node, Value
from caffe_repro.layers.loss import LabelledLayer
from caffe_repro.layers.sources import Source
from caffe_repro.net.plan import Plan
from caffe_repro.net.recognition import vgg_config_of
from caffe_repro.proto.blobs import Floats
from caffe_repro.verify.dump import Dump, DumpedLayer, Kind, array_name
from caffe_repro.verify.mean_layer import mean_layer
from caffe_repro.vgg.configs import TOTAL_STRIDE

_BUILDERS = {"A": "vgg11", "B": "vgg13", "D": "vgg16", "E": "vgg19"}
_CAFFE_TYPES: dict[type, str] = {
    nn.Conv2d: "Convolution",
    nn.ReLU: "ReLU",
    nn.MaxPool2d: "Pooling",
    nn.Linear: "InnerProduct",
    nn.Dropout: "Dropout",
}
_USE_CAFFE = "use --against caffe"


def random_params(plan: Plan, seed: int) -> list[Floats]:
    """He's scale, which keeps the activations of a deep ReLU net near 1."""
    generator = np.random.default_rng(seed)
    scales = (np.sqrt(2 / np.prod(param.shape[1:])) if param.shape[1:] else 0.1 for param in plan.params)
    drawn = zip(plan.params, scales, strict=True)
    return [generator.standard_normal(param.shape, np.float32) * np.float32(scale) for param, scale in drawn]


def torchvision_dump(
    plan: Plan, params: Sequence[Floats], inputs: Mapping[str, Floats], seed: int, gradients: bool
) -> Dump:
    import torchvision

    modules = _matched_modules(plan, params, torchvision)
    generator = torch.Generator().manual_seed(seed)
    values = _input_values(plan, inputs, generator)
    arrays: dict[str, Any] = {}

    def record(number: int, kind: Kind, tensors: Sequence[Tensor]) -> None:
        arrays.update((array_name(number, kind, slot), t.detach().numpy()) for slot, t in enumerate(tensors))

    for number, node in enumerate(plan.graph.nodes):
        if node.bottoms:
            bottom, *labels = (values[value].detach() for value in node.bottoms)
            top = values[node.tops[0]] = _apply(node, modules.get(node), bottom.requires_grad_(), labels)
            if gradients and top.requires_grad:
                top_diff = torch.randn(top.shape, generator=generator)
                weights = modules[node].parameters() if node in modules else ()
                bottom_diff, *blob_diffs = torch.autograd.grad(top, [bottom, *weights], top_diff)
                record(number, "top_diff", [top_diff])
                record(number, "bottom_diff", [bottom_diff])
                record(number, "blob_diff", blob_diffs)
        record(number, "top", [values[top] for top in node.tops if top in values])
    layers = [DumpedLayer(node.name, node.type, list(node.definition.top)) for node in plan.graph.nodes]
    return Dump(f"torchvision {torchvision.__version__}", layers, arrays)


class _ChannelOffsets(nn.Module):
    def __init__(self, offsets: nn.Parameter):
        super().__init__()
        self.offsets = offsets

    def forward(self, images: Tensor) -> Tensor:
        return images + self.offsets.view(-1, 1, 1)


def _matched_modules(plan: Plan, params: Sequence[Floats], torchvision: Any) -> dict[Node, nn.Module]:
    builder = _BUILDERS.get(vgg_config_of(plan.graph) or "")
    if builder is None:
        raise CaffeReproError(f"torchvision has only VGG {some_of(_BUILDERS)}", plan.graph.origin.path, _USE_CAFFE)
    with torch.device("meta"):
        model = getattr(torchvision.models, builder)().eval()
    remaining = [*model.features, *model.classifier]
    modules: dict[Node, nn.Module] = {}
    mean = mean_layer(plan)
    for planned in plan.layers:
        node = planned.node
        if isinstance(planned.layer, Source) or not remaining:
            continue
        weights = [nn.Parameter(torch.from_numpy(params[index])) for index in planned.params]
        if planned is mean:
            modules[node] = _ChannelOffsets(weights[0])
            continue
        if isinstance(remaining[0], nn.Dropout) and node.type != "Dropout":
            remaining.pop(0)  # deploy files may leave it out
        module = modules[node] = remaining.pop(0)
        if _CAFFE_TYPES[type(module)] != node.type:
            raise node.origin.error(f"torchvision's {builder} has {module} in this place")
        if isinstance(module, nn.ReLU):
            module.inplace = False
        if weights:
            module.weight, module.bias = weights[0], weights[1] if len(weights) > 1 else None
    return modules


def _input_values(plan: Plan, inputs: Mapping[str, Floats], generator: torch.Generator) -> dict[Value, Tensor]:
    labels = {p.node.bottoms[1] for p in plan.layers if isinstance(p.layer, LabelledLayer)}
    values = {}
    for name, value in plan.inputs.items():
        shape = plan.shapes[value]
        if len(shape) == 4 and value not in labels and (shape[2] % TOTAL_STRIDE or shape[3] % TOTAL_STRIDE):
            raise plan.graph.producers[value].origin.error(
                f"torchvision rounds pooled sizes down and Caffe up, so sides must be multiples of {TOTAL_STRIDE}",
                _USE_CAFFE,
            )
        drawn = torch.randn(shape, generator=generator)
        values[value] = (
            torch.tensor(inputs[name]) if name in inputs else (drawn > 0).float() if value in labels else drawn
        )
    return values


def _apply(node: Node, module: nn.Module | None, bottom: Tensor, labels: list[Tensor]) -> Tensor:
    """What follows the last of torchvision's modules is done by PyTorch's own functions."""
    if module is not None:
        return module(bottom.flatten(1) if isinstance(module, nn.Linear) else bottom)
    if node.type == "Softmax":
        return bottom.softmax(1)
    if node.type == "SoftmaxWithLoss":
        return nn.functional.cross_entropy(bottom, labels[0].flatten().long())
    if node.type == "Accuracy":
        best = bottom.topk(node.definition.accuracy_param.top_k).indices
        return (best == labels[0].reshape(-1, 1)).any(1).float().mean()
    raise node.origin.error("torchvision's VGG ends before this layer", _USE_CAFFE)
