"""torchvision's and timm's VGGs as a deploy prototxt and a caffemodel."""

import json
import logging
import math
import pickle
import re
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from caffe_repro.data.imagenet import imagenet_class_names
from caffe_repro.errors import CaffeReproError, counted
from caffe_repro.files import read_text, write_text
from caffe_repro.net.module import save_weights
from caffe_repro.net.reading import read_plan
from caffe_repro.proto.prototxt import parse_net
from caffe_repro.proto.schema import format_shape
from caffe_repro.vgg import paper
from caffe_repro.vgg.configs import BLOCK_WIDTHS, TOTAL_STRIDE, weight_layers
from caffe_repro.vgg.nets import deploy_net_text
from caffe_repro.vgg.variant import Variant

log = logging.getLogger(__name__)

_CONFIG_BY_DEPTH = {weight_layers(config): config for config in "ABDE"}
_CLASSIFIERS = (("classifier.0", "classifier.3", "classifier.6"), ("pre_logits.fc1", "pre_logits.fc2", "head.fc"))
_BATCH_NORM_EPSILON = 1e-5


@dataclass(frozen=True)
class _Source:
    name: str
    tensors: dict[str, Tensor]
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)  # RGB, for pixels in 0-1
    std: tuple[float, ...] = (0.229, 0.224, 0.225)


def import_weights(source: str, folder: Path, force: bool = False) -> tuple[Path, Path]:
    """The net takes raw BGR 0-255 pixels. Returns the prototxt and the caffemodel."""
    loaded = _load(source)
    net_path, weights_path = folder / f"{loaded.name}_deploy.prototxt", folder / f"{loaded.name}.caffemodel"
    if not force and (existing := [path for path in (net_path, weights_path) if path.exists()]):
        raise CaffeReproError("already exists", existing[0], hint="give --force to replace it")
    layers = _weight_layers(loaded, source)
    variant = _variant(layers, source)
    text = deploy_net_text(variant, subtracts_mean=True)
    plan = read_plan(parse_net(text))

    # The mean cannot fold into the first bias: the source pads with zeros after subtracting it, so the
    # borders would differ. It gets a layer of its own.
    layers = [*_for_raw_pixels(layers[:-3], loaded.std), *layers[-3:]]
    tensors = [-255 * torch.tensor(loaded.mean).flip(0), *(tensor for layer in layers for tensor in layer)]
    for param, tensor in zip(plan.params, tensors, strict=True):
        if tensor.numel() != math.prod(param.shape) or tensor.shape[0] != param.shape[0]:
            shapes = f"{format_shape(tuple(tensor.shape))}, not {format_shape(param.shape)}"
            raise CaffeReproError(f"this is not a VGG: the {param.spec.name} of {param.owner.name} is {shapes}", source)
    names = imagenet_class_names() if variant.classes == paper.CLASSES else ()
    save_weights(weights_path, plan, [tensor.contiguous().numpy() for tensor in tensors], names)
    write_text(net_path, text)
    return net_path, weights_path


def _for_raw_pixels(convolutions: list[tuple[Tensor, Tensor]], std: tuple[float, ...]) -> list[tuple[Tensor, Tensor]]:
    """Folds the channel swap and the division by 255 std into the convolutions.

    ReLU and max pooling pass a factor through, so each layer takes an equal share of the division. Were it
    all in the first, fine-tuning would move that layer's tiny weights thousands of times too fast.
    """
    whole = 255 * sum(std) / len(std)
    share = whole ** (1 / len(convolutions))
    (first, bias), *rest = convolutions
    evened = (first * whole / (255 * torch.tensor(std).view(3, 1, 1))).flip(1), bias
    return [
        (weight / share, bias * whole / share**depth) for depth, (weight, bias) in enumerate([evened, *rest], start=1)
    ]


def _load(source: str) -> _Source:
    if Path(source).is_file():
        return _Source(Path(source).stem, _read_checkpoint(Path(source)))
    name = source.rpartition("/")[2]
    log.info("Fetching %s", source)
    try:
        if re.fullmatch(r"(torchvision/)?vgg(11|13|16|19)(_bn)?", source):
            from torchvision.models import get_model_weights

            return _Source(name, get_model_weights(name).DEFAULT.get_state_dict(weights_only=True))
        if re.fullmatch(r"([\w.-]+/)?[\w.-]*vgg[\w.-]*", source) and not source.endswith(
            (".pth", ".pt", ".safetensors")
        ):
            return _from_hub(source if "/" in source else f"timm/{source}", name)
    except (OSError, ValueError) as error:
        problem = f"cannot download it: {str(error).splitlines()[0]}"
        raise CaffeReproError(problem, source, hint="download the weights yourself, and give the file") from error
    raise CaffeReproError(
        "this is neither a file nor the name of a VGG", source, hint="names look like vgg16 or timm/vgg16.tv_in1k"
    )


def _from_hub(repository: str, name: str) -> _Source:
    from huggingface_hub import hf_hub_download

    settings = json.loads(read_text(hf_hub_download(repository, "config.json"))).get("pretrained_cfg", {})
    tensors = _read_checkpoint(Path(hf_hub_download(repository, "model.safetensors")))
    return _Source(name, tensors, tuple(settings.get("mean", _Source.mean)), tuple(settings.get("std", _Source.std)))


def _read_checkpoint(path: Path) -> dict[str, Tensor]:
    """Never runs code from the file."""
    import safetensors.torch

    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        stored = torch.load(path, "cpu", weights_only=True)
        stored = stored.get("state_dict", stored.get("model", stored))
        return {name.removeprefix("module."): t for name, t in stored.items() if isinstance(t, Tensor)}
    except (
        OSError,
        RuntimeError,
        EOFError,
        LookupError,
        AttributeError,
        pickle.PickleError,
        safetensors.SafetensorError,
    ) as error:
        raise CaffeReproError("this is not a PyTorch state dict or a safetensors file", path) from error


def _weight_layers(source: _Source, where: str) -> list[tuple[Tensor, Tensor]]:
    """Weights and biases in order, with any batch normalisation folded into its convolution."""
    tensors = {name: tensor.detach().float() for name, tensor in source.tensors.items()}
    layers: list[tuple[Tensor, Tensor]] = []
    try:
        for number in sorted({int(name.split(".")[1]) for name in tensors if name.startswith("features.")}):
            weight, bias = tensors[f"features.{number}.weight"], tensors[f"features.{number}.bias"]
            if weight.ndim == 1:
                gain = weight / (tensors[f"features.{number}.running_var"] + _BATCH_NORM_EPSILON).sqrt()
                filters, offsets = layers.pop()
                weight = filters * gain.view(-1, 1, 1, 1)
                bias = bias + gain * (offsets - tensors[f"features.{number}.running_mean"])
            layers.append((weight, bias))
        classifier = next((names for names in _CLASSIFIERS if f"{names[0]}.weight" in tensors), _CLASSIFIERS[0])
        return layers + [(tensors[f"{name}.weight"], tensors[f"{name}.bias"]) for name in classifier]
    except (LookupError, ValueError) as error:
        raise CaffeReproError(f"this is not a torchvision or timm VGG: it has no {error}", where) from error


def _variant(layers: list[tuple[Tensor, Tensor]], where: str) -> Variant:
    if len(layers) not in _CONFIG_BY_DEPTH or layers[0][0].shape[1:] != (3, 3, 3):
        raise CaffeReproError(
            f"it has {counted(len(layers), 'weight layer')}, and is not a VGG for colour images", where
        )
    positions = layers[-3][0][0].numel() // len(layers[-4][0])
    width = len(layers[0][0]) / BLOCK_WIDTHS[0]
    return Variant(_CONFIG_BY_DEPTH[len(layers)], len(layers[-1][0]), TOTAL_STRIDE * math.isqrt(positions), width)
