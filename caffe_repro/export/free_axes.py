"""Which axes of its inputs a net lets the caller choose, found by asking it for other shapes."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from caffe_repro.errors import CaffeReproError
from caffe_repro.export.ir import Pattern
from caffe_repro.layers.recurrent import LSTMUnit, Recurrent
from caffe_repro.net.plan import Plan, Shapes
from caffe_repro.proto.schema import Shape

InputShapes = dict[str, Shape]

# Not 1, which torch treats specially. The last is large, to pass any limit in a layer's code.
_BATCHES = (2, 3, 7, 1009)
_MOST_GROUPS = 100

# Each adds (times the side, rounded up to _ALIGNMENT) + pixels. Nets with skip connections take only
# multiples of their stride, so the first five keep the alignment. The rest vary the remainders.
_ALIGNMENT = 64
_GROWTHS = ((0, 64), (1, 0), (2, 64), (4, 0), (3, 128), (0, 1), (0, 22), (1, 11), (3, 47), (2, 30))
_FEWEST_LARGE_SIZES = 3  # so that even the deepest layer sees several sizes


@dataclass(frozen=True)
class FreeAxes:
    patterns: dict[str, Pattern]
    example: InputShapes
    probes: tuple[Shapes, ...]  # all the net's shapes, at inputs that vary each free axis
    checks: tuple[InputShapes, InputShapes]  # two small batch sizes that are not the example's
    other_size: InputShapes | None = None


def fixed_axes(plan: Plan, names: list[str]) -> FreeAxes:
    shapes = {name: plan.shapes[plan.inputs[name]] for name in names}
    return FreeAxes(dict(shapes), shapes, (plan.shapes_for(shapes),), (shapes, shapes))


def with_free_batch(plan: Plan, axes: FreeAxes, name: str) -> Iterator[FreeAxes]:
    """Each way to free this input's batch axis that the net accepts, the most natural first."""
    label = f"{name}_batch" if any(map(has_free_axis, axes.patterns.values())) else "batch"
    has_sequences = any(isinstance(planned.layer, Recurrent | LSTMUnit) for planned in plan.layers)
    for group in itertools.islice(_batch_groups(axes, name, 2 if has_sequences else 1), _MOST_GROUPS):
        # A net that reshapes or slices its batch may take only multiples of the declared one.
        for unit in dict.fromkeys((1, axes.example[name][group[name]])):
            probes = [_shapes(plan, _with(axes.example, group, unit * batch)) for batch in _BATCHES]
            first, second = _with(axes.checks[0], group, unit), _with(axes.checks[1], group, 3 * unit)
            if all(probes) and _shapes(plan, first):
                example = _with(axes.example, group, unit * _BATCHES[0])
                earlier = axes.probes if len(axes.probes) > 1 else ()
                yield FreeAxes(_with(axes.patterns, group, label), example, (*probes, *earlier), (first, second))
                break


def has_free_axis(pattern: Pattern) -> bool:
    return any(isinstance(size, str) for size in pattern)


def _batch_groups(axes: FreeAxes, name: str, leading: int) -> Iterator[dict[str, int]]:
    """Axes that must change together. The batch is among the `leading` axes: a sequence has it second."""
    others = [other for other, pattern in axes.patterns.items() if other != name and not has_free_axis(pattern)]
    for axis, size in enumerate(axes.example[name][:leading]):
        choices = {
            other: [a for a, side in enumerate(axes.example[other][:leading]) if side == size] for other in others
        }
        alike = [other for other in others if choices[other]]
        for count in range(len(alike) + 1):
            for chosen in itertools.combinations(alike, count):
                for places in itertools.product(*(choices[other] for other in chosen)):
                    yield {name: axis, **dict(zip(chosen, places, strict=True))}


def with_free_size(plan: Plan, axes: FreeAxes) -> FreeAxes | None:
    """Also frees the images' height and width, if the net takes much larger ones."""
    images = [name for name, shape in axes.example.items() if len(shape) == 4 and min(shape[2:]) > 1]

    def grown(shapes: InputShapes, index: int) -> InputShapes:
        # The width takes the next growth of the same five, so that it cannot be mistaken for the height.
        growths = _GROWTHS[index], _GROWTHS[index // 5 * 5 + (index + 1) % 5]
        return shapes | {name: (*shapes[name][:2], *map(_grow, shapes[name][2:], growths)) for name in images}

    probes = {index: probe for index in range(len(_GROWTHS)) if (probe := _shapes(plan, grown(axes.example, index)))}
    if not images or sum(_GROWTHS[index][0] > 0 for index in probes) < _FEWEST_LARGE_SIZES:
        return None
    patterns = axes.patterns | {name: (*axes.patterns[name][:2], "height", "width") for name in images}
    smallest = min((grown(axes.checks[0], index) for index in probes), key=lambda shapes: sum(shapes[images[0]]))
    return replace(axes, patterns=patterns, probes=(*axes.probes, *probes.values()), other_size=smallest)


def _grow(side: int, growth: tuple[int, int]) -> int:
    return side + growth[0] * -(-side // _ALIGNMENT) * _ALIGNMENT + growth[1]


def _with(shapes: Mapping[str, Pattern], group: dict[str, int], size: int | str) -> dict[str, Any]:
    return {
        name: tuple(size if group.get(name) == axis else old for axis, old in enumerate(shape))
        for name, shape in shapes.items()
    }


def _shapes(plan: Plan, inputs: InputShapes) -> Shapes:
    """Empty if the net does not take these inputs."""
    try:
        return plan.shapes_for(inputs)
    except CaffeReproError:
        return {}
