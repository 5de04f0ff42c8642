"""What an export must compute: the reference net's results on made-up inputs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from caffe_repro.errors import CaffeReproError
from caffe_repro.export.free_axes import FreeAxes, InputShapes
from caffe_repro.export.support import refusal
from caffe_repro.graph.ir import Value
from caffe_repro.net.closeness import relative_error
from caffe_repro.net.module import Net, to_array
from caffe_repro.net.program import reference_steps
from caffe_repro.proto.blobs import Floats
from caffe_repro.proto.schema import Shape, format_shape

TOLERANCE = 1e-4  # relative to a blob's largest value

Draw = Callable[[np.random.Generator, Shape], np.ndarray]

# The net does not say which inputs are indices, flags or positive, so these are tried in turn.
_DRAWS: tuple[Draw, ...] = (
    lambda random, shape: random.standard_normal(shape),
    lambda random, shape: random.standard_normal(shape) if len(shape) > 3 else random.integers(2, size=shape),
    lambda random, shape: random.integers(2, size=shape),
    lambda random, shape: random.uniform(0.1, 1, shape),
)


@dataclass(frozen=True)
class Example:
    inputs: dict[str, Floats]
    outputs: dict[str, Floats]

    def __str__(self) -> str:
        return ", ".join(format_shape(array.shape) for array in self.inputs.values())

    def errors(self, outputs: Mapping[str, Floats]) -> dict[str, float]:
        return {name: difference(outputs[name], expected) for name, expected in self.outputs.items()}


def make_examples(net: Net, axes: FreeAxes) -> list[Example]:
    shapes = [*axes.checks, axes.other_size] if axes.other_size else axes.checks
    return [_example(net, inputs, seed) for seed, inputs in enumerate(shapes)]


@torch.no_grad()
def _example(net: Net, shapes: InputShapes, seed: int) -> Example:
    unread = {name: np.zeros(net.plan.shapes[value]) for name, value in net.plan.inputs.items() if name not in shapes}
    problem = CaffeReproError(
        "its outputs are not finite, so an export could not be checked",
        net.plan.graph.origin.path,
        hint="the weights may come from a run that diverged",
    )
    for draw in _DRAWS:
        random = np.random.default_rng(seed)
        inputs = {name: np.asarray(draw(random, shape), np.float32) for name, shape in shapes.items()}
        _forget_state(net)
        try:
            outputs = {name: to_array(top) for name, top in net(**inputs, **unread).items()}
        except CaffeReproError as error:
            problem = error
            continue
        if all(np.isfinite(array).all() for array in outputs.values()):
            return Example(inputs, outputs)
    raise problem


def outputs_are_blind(examples: list[Example]) -> bool:
    """Whether different inputs gave the same outputs, as through a saturated Softmax. Agreement then proves little."""
    first, second = examples[0].outputs, examples[1].outputs
    return all(difference(np.resize(first[name], top.shape), top) <= TOLERANCE for name, top in second.items())


def _forget_state(net: Net) -> None:
    for planned in net.plan.layers:
        planned.layer.reset()


def difference(exported: Floats, reference: Floats) -> float:
    if exported.shape != reference.shape or not np.isfinite(exported).all():
        return np.inf
    return relative_error(torch.tensor(exported), torch.tensor(reference))


@torch.no_grad()
def check_each_layer(net: Net, example: Example, exported: Mapping[Value, Floats]) -> float:
    """Gives each reference layer the export's own bottoms, so that no error is inherited. Returns the largest."""
    shapes = net.plan.shapes_for({name: array.shape for name, array in example.inputs.items()})

    def bottom(value: Value) -> Tensor:
        # The export does not compute a blob that is read only for its shape.
        return torch.from_numpy(exported[value]) if value in exported else torch.zeros(shapes[value])

    _forget_state(net)
    params, errors = net.param_list, [0.0]
    for step in reference_steps(net.plan):
        tops = step.compute([bottom(value) for value in step.bottoms], [params[index] for index in step.params])
        errors += [
            difference(exported[v], to_array(top)) for v, top in zip(step.tops, tops, strict=True) if v in exported
        ]
        if max(errors) > TOLERANCE:
            raise refusal(step.layers[0].node, f"its export differs from the reference by {max(errors):.1e}")
    return max(errors)
