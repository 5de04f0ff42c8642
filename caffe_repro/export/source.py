"""A trace as the text of a Python file that needs only torch and safetensors."""

import inspect
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from caffe_repro.export.expressions import Code
from caffe_repro.export.ir import Pattern, Trace
from caffe_repro.export.module_body import INDENT, ModuleBody
from caffe_repro.export.names import escaped, quoted
from caffe_repro.graph.ir import Graph
from caffe_repro.layers.forks.standalone import Standalone

SOURCE_FILE, WEIGHTS_FILE = "model.py", "weights.safetensors"

_TEMPLATE = '''\
"""{title}, exported from the Caffe net {file_name} by caffe-repro.

    from model import load

    net = load()
    outputs = net({arguments})

Inputs and outputs are the Caffe blobs, in float32. The module does no preprocessing.

{blobs}
"""

from pathlib import Path

import torch
{functional_import}from safetensors.torch import load_file
from torch import Tensor, nn


class {class_name}(nn.Module):
    def __init__(self) -> None:
        super().__init__()
{init}
{forward}


def load(weights: str | Path = Path(__file__).with_name("{weights_file}")) -> {class_name}:
    """The trained net, in eval mode, which is Caffe's TEST phase."""
    net = {class_name}()
    net.load_state_dict(load_file(weights))
    return net.eval()


def _check_shape(name: str, blob: Tensor, expected: tuple[int | None, ...]) -> None:
    """None stands for any size. At other shapes than these, the module could differ from Caffe."""
    if blob.ndim != len(expected) or any(n is not None and n != size for n, size in zip(expected, blob.shape)):
        raise ValueError(f"{{name}} has shape {{tuple(blob.shape)}}, but must have {{expected}}")
{functions}'''

_NAMES_IN_TEMPLATE = ("Path", "Tensor", "F", "None", "True", "False", "ValueError")


@dataclass(frozen=True)
class Source:
    text: str
    class_name: str
    tensors: dict[str, Tensor]


def write_source(trace: Trace, graph: Graph) -> Source:
    body = ModuleBody(trace)
    signature = ["self", *(f"{parameter}: Tensor" for parameter in body.parameters.values())]
    forward = Code(f"forward({', '.join(signature)})", head="forward", arguments=tuple(signature)).lines("def ", "    ")
    forward[-1] += " -> dict[str, Tensor]:"
    for name, parameter in body.parameters.items():
        expected = tuple(None if isinstance(size, str) else size for size in trace.patterns[name])
        forward.append(f"{INDENT}_check_shape({quoted(name)}, {parameter}, {expected})")
    forward += body.forward_lines
    functions = "".join(f"\n\n{source}" for source in _function_sources(body.standalones))
    title = graph.name or graph.origin.path.stem
    class_name = _class_name(title)
    text = _TEMPLATE.format(
        title=escaped(title),
        file_name=escaped(graph.origin.path.name),
        arguments=", ".join(body.parameters.values()),
        blobs="\n".join(map(escaped, describe(trace))),
        functional_import="import torch.nn.functional as F\n" * bool(re.search(r"\bF\.", "".join(forward) + functions)),
        class_name=class_name,
        init="".join(f"{line}\n" for line in body.init_lines),
        forward="\n".join(forward),
        weights_file=WEIGHTS_FILE,
        functions=functions,
    )
    return Source(text, class_name, body.tensors)


def describe(trace: Trace) -> list[str]:
    """What a user of either export needs to know."""
    lines = [f"Input {name}: {format_pattern(pattern)}" for name, pattern in trace.patterns.items()]
    lines += [f"Output {name}" for name in trace.outputs]
    return lines + [f"Layer {node.name} starts from a zero state at every call" for node in trace.stateful]


def format_pattern(pattern: Pattern) -> str:
    return " x ".join(map(str, pattern)) or "scalar"


def _class_name(title: str) -> str:
    name = "".join(word[0].upper() + word[1:] for word in re.findall("[A-Za-z0-9]+", title))
    return name if name[:1].isalpha() and name not in _NAMES_IN_TEMPLATE else f"Net{name}"


def _function_sources(standalones: Iterable[Standalone]) -> list[str]:
    """Of these functions, and of those in their modules that they call."""
    functions: list[Callable[..., Any]] = [standalone.function for standalone in standalones]
    sources = []
    for function in functions:  # grows as it is read
        sources.append(inspect.getsource(function).removeprefix("@Standalone\n"))
        for name in re.findall(r"(\w+)\(", sources[-1]):
            if inspect.isfunction(callee := function.__globals__.get(name)) and callee not in functions:
                functions.append(callee)
    return sources
