"""A net as a list of steps, and the loop that runs them."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from caffe_repro.graph.ir import Value
from caffe_repro.layers.sources import Source
from caffe_repro.net.plan import Plan, PlannedLayer

Compute = Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]]


@dataclass(frozen=True)
class Step:
    """One layer, or several fused. `compute` takes the bottoms and the parameters, and gives the tops."""

    layers: tuple[PlannedLayer, ...]
    compute: Compute
    reads_crops: bool = False  # its bottom may be a batch of Crops, which it finishes as it reads

    @property
    def bottoms(self) -> tuple[Value, ...]:
        return self.layers[0].node.bottoms

    @property
    def tops(self) -> tuple[Value, ...]:
        return self.layers[-1].node.tops

    @property
    def params(self) -> tuple[int, ...]:
        return tuple(index for planned in self.layers for index in planned.params)


def reference_steps(plan: Plan) -> list[Step]:
    return [reference_step(plan, planned) for planned in plan.layers if not isinstance(planned.layer, Source)]


def reference_step(plan: Plan, planned: PlannedLayer) -> Step:
    flags = planned.node.definition.propagate_down
    if flags and len(flags) != len(planned.node.bottoms):
        raise planned.node.origin.at("propagate_down").error("give propagate_down once per bottom, or not at all")
    blocked = set() if plan.graph.header.force_backward else {i for i, flag in enumerate(flags) if not flag}

    layer, names = planned.layer, [spec.name for spec in planned.specs]
    shapes, is_reshaped = [spec.shape for spec in planned.specs], plan.reshapes_params(planned)

    def compute(bottoms: Sequence[Tensor], params: Sequence[Tensor]) -> Sequence[Tensor]:
        if blocked:
            bottoms = [bottom.detach() if i in blocked else bottom for i, bottom in enumerate(bottoms)]
        if not names:
            return layer.forward(*bottoms)
        blobs = map(Tensor.reshape, params, shapes) if is_reshaped else params
        return layer.forward(*bottoms, **dict(zip(names, blobs, strict=True)))

    return Step((planned,), compute)


class Program:
    """Runs steps in order, and lets go of each value after its last use unless it is to be kept."""

    def __init__(self, steps: Sequence[Step], keep: Collection[Value]):
        self.steps, self.keep = steps, keep
        self.crop_inputs = {bottom for step in steps if step.reads_crops for bottom in step.bottoms}
        self.crop_inputs -= {*keep, *(bottom for step in steps if not step.reads_crops for bottom in step.bottoms)}
        last_use = {value: index for index, step in enumerate(steps) for value in (*step.tops, *step.bottoms)}
        spent: list[list[Value]] = [[] for _ in steps]
        for value, index in last_use.items():
            if value not in keep:
                spent[index].append(value)
        self._schedule = [
            (step.compute, step.bottoms, step.params, step.tops, done) for step, done in zip(steps, spent, strict=True)
        ]

    def run(self, inputs: dict[Value, Any], params: Sequence[Tensor]) -> dict[Value, Tensor]:
        values = dict(inputs)
        for compute, bottoms, indices, tops, spent in self._schedule:
            results = compute([values[b] for b in bottoms], [params[i] for i in indices])
            if not bottoms and (peers := [*params, *inputs.values()]):  # such a step cannot tell the net's device
                results = [result.to(peers[0]) for result in results]
            values.update(zip(tops, results, strict=True))
            for value in spent:
                del values[value]
        return values
