"""The reference net: plain float32 PyTorch, one step per layer."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from caffe_repro.data.augment import Crops
from caffe_repro.errors import CaffeReproError, StrPath, some_of
from caffe_repro.graph.ir import Value
from caffe_repro.layers.fillers import filled
from caffe_repro.net.matching import Match, match_weights
from caffe_repro.net.memory import check_params_fit
from caffe_repro.net.plan import Plan
from caffe_repro.net.program import Program, Step, reference_steps
from caffe_repro.proto import schema
from caffe_repro.proto.blobs import Floats
from caffe_repro.proto.weights import LayerToSave, write_weights

_MOST_REMEMBERED_SHAPES = 4096


class Net(nn.Module):
    """A Caffe net. Inputs and results are keyed by blob name; parameters keep Caffe's order and shapes."""

    def __init__(self, plan: Plan, match: Match | None = None, shared: Mapping[int, nn.Parameter] | None = None):
        """Parameters come from `shared`, else from `match`, else from their fillers."""
        super().__init__()
        check_params_fit(plan)
        match, shared = match or match_weights(plan, []), shared or {}
        self.plan = plan
        self.class_names = match.class_names or tuple(plan.graph.header.class_name)
        self.layers = nn.ModuleDict()
        self._slots: list[tuple[Any, str]] = []
        for index, param in enumerate(plan.params):
            if not self._slots or param.owner is not plan.params[index - 1].owner:
                holder = self.layers[self._attribute_name(param.owner.name)] = nn.Module()
            holder.register_parameter(param.spec.name, shared[index] if index in shared else self._create(index, match))
            self._slots.append((holder, param.spec.name))
        self._programs: dict[frozenset[Value], Program] = {}
        self._checked_shapes: set[tuple[torch.Size, ...]] = set()
        self.train(plan.graph.phase == "TRAIN")

    def _attribute_name(self, layer_name: str) -> str:
        name = layer_name.replace(".", "_") or "_"
        while hasattr(self.layers, name):
            name += "_"
        return name

    def _create(self, index: int, match: Match) -> nn.Parameter:
        param, stored = self.plan.params[index], match.values.get(index)
        values = filled(param.spec.filler, param.shape) if stored is None else torch.from_numpy(stored)
        forced = self.plan.graph.header.force_backward and not param.spec.is_statistic
        return nn.Parameter(values, requires_grad=forced or param.lr_mult != 0)

    @property
    def param_list(self) -> list[nn.Parameter]:
        """One tensor for each of `plan.params`."""
        return [
            # Going through the module is slow, and is needed only under torch's parametrizations.
            holder._parameters[name] if name in holder._parameters else getattr(holder, name)
            for holder, name in self._slots
        ]

    @property
    def params(self) -> dict[str, list[nn.Parameter]]:
        """Each layer's blobs, as in pycaffe."""
        tensors = self.param_list
        return {layer.node.name: [tensors[i] for i in layer.params] for layer in self.plan.layers if layer.params}

    def train(self, mode: bool = True) -> Self:
        for planned in self.plan.layers:
            if not planned.node.definition.HasField("phase"):  # a layer that states its phase keeps it
                planned.layer.training = mode
        return super().train(mode)

    def forward(self, /, *single_input: Any, **inputs: Any) -> dict[str, Tensor]:
        """The output blobs."""
        outputs = self.plan.graph.outputs
        values = self.compute(self._named(single_input, inputs), outputs)
        return {output.name: values[output].contiguous() for output in outputs}

    def blobs(self, /, *single_input: Any, **inputs: Any) -> dict[str, Tensor]:
        """Every blob. As in Caffe, one that is changed in place shows its last value."""
        blobs = self.plan.graph.blobs
        values = self.compute(self._named(single_input, inputs), blobs.values())
        return {name: values[value].contiguous() for name, value in blobs.items()}

    def loss_and_outputs(self, inputs: Mapping[str, Any]) -> tuple[Tensor, dict[str, Tensor]]:
        """Caffe's objective: the weighted sum of all the elements of every top that has a loss weight."""
        weights, outputs = self.plan.loss_weights, self.plan.graph.outputs
        values = self.compute(inputs, [*weights, *outputs])
        terms = [values[top].sum() * weight for top, weight in weights.items()] or [torch.zeros((), device=self.device)]
        return sum(terms[1:], terms[0]), {output.name: values[output] for output in outputs}

    def compute(self, inputs: Mapping[str, Any], wanted: Collection[Value]) -> dict[Value, Tensor]:
        keep = frozenset(wanted)
        if keep not in self._programs:
            self._programs[keep] = Program(self.steps(keep), keep)
        program, params = self._programs[keep], self.param_list
        return self.run(program, self._checked(inputs, params, program.crop_inputs), params)

    def run(self, program: Program, inputs: dict[Value, Any], params: Sequence[Tensor]) -> dict[Value, Tensor]:
        return program.run(inputs, params)

    def steps(self, keep: Collection[Value]) -> list[Step]:
        """How to run the net so that the values in `keep` exist."""
        return reference_steps(self.plan)

    @property
    def device(self) -> torch.device:
        return next((param.device for param in self.parameters()), torch.device("cpu"))

    def _named(self, single_input: tuple[Any, ...], inputs: dict[str, Any]) -> dict[str, Any]:
        if not single_input:
            return inputs
        if len(single_input) > 1 or next(iter(self.plan.inputs), None) in (None, *inputs):
            raise CaffeReproError(f"give the inputs by name: {some_of(self.plan.inputs)}", self.plan.graph.origin.path)
        return {next(iter(self.plan.inputs)): single_input[0], **inputs}

    def _checked(
        self, inputs: Mapping[str, Any], params: Sequence[Tensor], as_crops: Collection[Value]
    ) -> dict[Value, Any]:
        expected = self.plan.inputs
        if inputs.keys() != expected.keys():
            raise CaffeReproError(
                f"the net's inputs are {self.plan.describe_inputs()}, but it was given {some_of(inputs)}",
                self.plan.graph.origin.path,
            )
        dtype, device = (params[0].dtype, params[0].device) if params else (torch.float32, None)
        tensors = {
            name: inputs[name]
            if value in as_crops and isinstance(inputs[name], Crops)
            else _as_tensor(inputs[name]).to(device, dtype)
            for name, value in expected.items()
        }
        shapes = tuple(tensor.shape for tensor in tensors.values())
        if shapes not in self._checked_shapes:
            self.plan.shapes_for({name: tuple(tensor.shape) for name, tensor in tensors.items()})
            if len(self._checked_shapes) < _MOST_REMEMBERED_SHAPES:
                self._checked_shapes.add(shapes)
        return {value: tensors[name] for name, value in expected.items()}

    @torch.no_grad()
    def assign(self, values: Mapping[int, Floats]) -> None:
        params = self.param_list
        for index, array in values.items():
            params[index].copy_(torch.from_numpy(array))

    def save(self, path: StrPath) -> None:
        """Writes a caffemodel, or HDF5 if the name ends in .h5."""
        save_weights(path, self.plan, [to_array(param) for param in self.param_list], self.class_names)

    def __getstate__(self) -> dict[str, Any]:
        # Programs are closures over this net's own layers; a copy makes its own.
        return {**self.__dict__, "_programs": {}}


def _as_tensor(values: Any) -> Tensor:
    if isinstance(values, Crops):
        return values.finished()
    # A copy, because torch rejects the negative strides of image[..., ::-1].
    return values if isinstance(values, Tensor) else torch.from_numpy(np.array(values, np.float32, order="C"))


def to_array(tensor: Tensor) -> Floats:
    return tensor.detach().to("cpu", torch.float32).contiguous().numpy()


def save_weights(
    path: StrPath,
    plan: Plan,
    values: Sequence[Floats],
    class_names: Sequence[str] = (),
    diffs: Sequence[Floats] = (),
) -> None:
    """`values` and `diffs` have one array for each of `plan.params`."""
    layers = []
    for planned in plan.layers:
        definition = schema.copy_of(planned.node.definition)
        definition.phase = planned.node.phase
        blobs = list(zip(planned.specs, planned.params, strict=True))
        layers.append(
            LayerToSave(
                definition,
                [values[index].reshape(spec.shape) for spec, index in blobs],
                [plan.params[index].owner is planned.node for _, index in blobs],
                [diffs[index].reshape(spec.shape) for spec, index in blobs if diffs],
            )
        )
    write_weights(path, plan.graph.name, layers, class_names)
