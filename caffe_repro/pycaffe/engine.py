"""A net with Caffe's memory: a blob for each top, and parameters that are views of blobs."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from caffe_repro.fast.fusion import fuse_blocks
from caffe_repro.graph.ir import Value
from caffe_repro.graph.wiring import AUTOMATIC_TOP
from caffe_repro.layers.generators import DummyData
from caffe_repro.layers.python_layer import PythonLayer
from caffe_repro.layers.sources import FedSource, Source
from caffe_repro.net.matching import Match
from caffe_repro.net.module import Net
from caffe_repro.net.plan import Plan, PlannedLayer
from caffe_repro.net.program import reference_steps
from caffe_repro.proto.blobs import Floats
from caffe_repro.proto.schema import Shape, format_shape
from caffe_repro.pycaffe.blob import Blob
from caffe_repro.pycaffe.feeding import DummyRunner, FedRunner, MemoryRunner, Reader
from caffe_repro.pycaffe.runners import Runner, SplitRunner, StepRunner
from caffe_repro.pycaffe.runtime import current_device
from caffe_repro.pycaffe.wiring import Wired, wire


def script_object(runner: Runner) -> Any:
    """What `net.layers` shows: for a Python layer the script's own object, whose methods it may call."""
    layer = runner.wired.planned and runner.wired.planned.layer
    return layer.instance if isinstance(layer, PythonLayer) else runner


class Engine(Net):
    def __init__(self, plan: Plan, match: Match | None, seed: int):
        super().__init__(plan, match)
        self.reader = Reader(plan, seed)
        self.named_blobs: dict[str, Blob] = {}
        self.runners: list[Runner] = []
        self._tensors = self.param_list
        self._users: list[list[tuple[Runner, int]]] = [[] for _ in plan.params]  # the owner first
        self._weighted_shapes: dict[Blob, Shape] = {}
        wiring, steps = wire(plan), reference_steps(plan)
        # A script may edit any blob before it goes backward, and only the reference steps are sure to see that.
        if not any(wired.needs_backward for wired in wiring):
            steps = fuse_blocks(plan, steps, keep=plan.shapes)
        self._steps = {step.layers[0]: step for step in steps}
        blob_of: dict[Value, Blob] = {}
        for wired in wiring:
            for top in wired.tops:
                if top.name not in self.named_blobs or top.name == AUTOMATIC_TOP:
                    self.named_blobs[top.name] = Blob(*plan.shapes.get(top, ()))
                blob_of[top] = self.named_blobs[top.name]
            self.runners.append(
                self._runner(wired, [blob_of[b] for b in wired.bottoms], [blob_of[t] for t in wired.tops])
            )
            self._seed_losses(self.runners[-1])

    def _runner(self, wired: Wired, bottoms: list[Blob], tops: list[Blob]) -> Runner:
        runner: Runner
        if (planned := wired.planned) is None:
            runner = SplitRunner(wired, bottoms, tops)
            runner.reshape()
        elif isinstance(planned.layer, FedSource):
            (runner := FedRunner(wired, bottoms, tops)).set_up(planned.layer, self.reader)
        elif planned.node.type == "MemoryData":
            (runner := MemoryRunner(wired, bottoms, tops)).set_up(planned.layer)
        elif isinstance(planned.layer, DummyData):
            (runner := DummyRunner(wired, bottoms, tops)).set_up(planned.layer)
        elif isinstance(planned.layer, Source):
            runner = Runner(wired, bottoms, tops)
        else:
            learns = [self._tensors[index].requires_grad for index in planned.params]
            (runner := StepRunner(wired, bottoms, tops)).set_up(
                self._steps[planned], learns, self.plan.graph.overwriters
            )
            self._add_blobs(runner, planned)
        return runner

    def _add_blobs(self, runner: Runner, planned: PlannedLayer) -> None:
        for position, (spec, index) in enumerate(zip(planned.specs, planned.params, strict=True)):
            tensor = self._tensors[index]
            runner.blobs.append(blob := Blob(*spec.shape))
            self._users[index].append((runner, position))
            if tensor.grad is None:
                tensor.grad = torch.from_numpy(blob.diff)
            blob.share_diff(tensor.grad.numpy())
            values = tensor.detach().numpy()
            if isinstance(planned.layer, PythonLayer):  # what the layer writes to its own blobs must last
                own = script_object(runner).blobs[position]
                own.assign(values.reshape(spec.shape))
                values = own.data
            self._keep_in(index, values)

    def _keep_in(self, index: int, memory: Floats) -> None:
        self._tensors[index].data = torch.from_numpy(memory).view(self.plan.params[index].shape)
        for runner, position in self._users[index]:
            runner.blobs[position].share_data(memory)

    @property
    def param_blobs(self) -> list[Blob]:
        """One for each of `plan.params`."""
        return [runner.blobs[position] for (runner, position), *_ in self._users]

    def share_weights_of(self, other: "Engine") -> list[str]:
        """By layer name. Returns the names that matched."""
        theirs = {runner.wired.name: runner.blobs for runner in other.runners if runner.blobs}
        shared = [p for p in self.plan.layers if p.params and p.node.name in theirs]
        for planned in shared:
            here, there = [spec.shape for spec in planned.specs], [blob.shape for blob in theirs[planned.node.name]]
            if here != there:
                raise planned.layer.error(
                    f"its blobs are {', '.join(map(format_shape, here))}, "
                    f"but the other net's are {', '.join(map(format_shape, there))}"
                )
        for planned in shared:
            for index, blob in zip(planned.params, theirs[planned.node.name], strict=True):
                self._keep_in(index, blob.data)
        return [planned.node.name for planned in shared]

    def reshape(self) -> None:
        for runner in self.runners:
            runner.reshape()
            self._seed_losses(runner)

    def _seed_losses(self, runner: Runner) -> list[Blob]:
        """The tops that count in the loss. As in Caffe, their diffs hold their weights."""
        weighted = []
        for top, weight in zip(runner.tops, runner.wired.loss_weights, strict=True):
            if weight:
                weighted.append(top)
                if self._weighted_shapes.get(top) != top.shape:
                    top.diff[...], self._weighted_shapes[top] = weight, top.shape
        return weighted

    @torch.enable_grad()  # a script may go backward after any pass, even a solver's test
    def run_forward(self, runners: Iterable[Runner]) -> float:
        """Returns their share of the loss."""
        device, loss = current_device(), 0.0
        for runner in runners:
            runner.forward(device)
            if any(runner.wired.loss_weights):
                loss += sum(float(np.vdot(top.data, top.diff)) for top in self._seed_losses(runner))
        return loss

    @torch.enable_grad()
    def run_backward(self, runners: Iterable[Runner]) -> None:
        device = current_device()
        for runner in runners:
            if runner.wired.needs_backward:
                runner.backward(device)

    def output_tensors(self) -> dict[str, Tensor]:
        return {top.name: torch.from_numpy(self.named_blobs[top.name].data) for top in self.plan.graph.outputs}

    def loss_and_outputs(self, inputs: Mapping[str, Any]) -> tuple[Tensor, dict[str, Tensor]]:
        """For a solver's tests, which read the data layers' batches themselves."""
        for name, values in inputs.items():
            self.named_blobs[name].store(values)
        loss = self.run_forward(runner for runner in self.runners if not isinstance(runner, FedRunner))
        return torch.tensor(loss), {name: values.clone() for name, values in self.output_tensors().items()}

    def zero_grad(self, set_to_none: bool = False) -> None:
        """The gradients are the blobs' diffs, so they stay."""
        for blob in self.param_blobs:
            blob.diff[...] = 0
