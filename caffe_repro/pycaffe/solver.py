"""pycaffe's solvers: the usual loop, update rules and snapshots, over nets whose blobs a script can reach."""

import copy
import logging
import secrets
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor

from caffe_repro.errors import StrPath
from caffe_repro.fast.world import World
from caffe_repro.graph.ir import Graph
from caffe_repro.proto.prototxt import read_solver
from caffe_repro.pycaffe import runtime
from caffe_repro.pycaffe.engine import Engine
from caffe_repro.pycaffe.net import Net
from caffe_repro.pycaffe.snapshots import ScriptWriter
from caffe_repro.pycaffe.trust import plan_trusted
from caffe_repro.solver import loop
from caffe_repro.solver.budget import MemoryBudget
from caffe_repro.solver.caffe_log import CaffeLog
from caffe_repro.solver.job import TrainOptions, make_job
from caffe_repro.solver.snapshot_files import load_snapshot
from caffe_repro.solver.start import check_history
from caffe_repro.solver.training_pass import Outputs, TrainingPass
from caffe_repro.solver.updates import Updater
from caffe_repro.solver.validation_pass import ValidationPass

log = logging.getLogger(__name__)

Callback = Callable[[], object]


class _ThroughBlobs(TrainingPass):
    """After it every blob shows its data and its diff, as in Caffe."""

    def __init__(self, engine: Engine, callbacks: Sequence[tuple[Callback, Callback]]):
        self.net, self.streams, self._engine, self._callbacks = engine, engine.reader.streams, engine, callbacks
        self.batch_sizes = [source.batch_size for source in self.streams.sources]

    def run(self, passes: int, backward: bool = True) -> tuple[Tensor, Outputs]:
        engine, callbacks, loss = self._engine, self._callbacks if backward else (), 0.0
        for on_start, _ in callbacks:
            on_start()
        for _ in range(passes):
            loss += engine.run_forward(engine.runners)
            if backward:
                engine.run_backward(reversed(engine.runners))
        for _, on_gradients_ready in callbacks:
            on_gradients_ready()
        self.last_inputs = {name: torch.from_numpy(engine.named_blobs[name].data) for name in engine.plan.inputs}
        return torch.tensor(loss / passes), engine.output_tensors()


class Solver:
    """Follows the file's `type`. Each subclass is of its own type whatever the file says, as in Caffe."""

    _type: ClassVar[str | None] = None

    def __init__(self, solver_file: StrPath):
        file = read_solver(solver_file)
        settings = file.definition
        if self._type and settings.type != self._type:
            if settings.HasField("type"):
                log.warning(
                    "%s asks for %s; as in Caffe, %sSolver ignores that", solver_file, settings.type, self._type
                )
            settings.type = self._type
        if settings.lr_policy != "poly":  # a script that calls step needs no max_iter
            settings.max_iter = settings.max_iter
        self._job = make_job(file, TrainOptions())
        self.param = self._job.settings  # live: a script may change base_lr between steps
        seed = self.param.random_seed if self.param.random_seed >= 0 else runtime.draw_seed()
        runtime.set_random_seed(seed)

        self.net = _net(self._job.train, seed)
        self.test_nets = [_net(graph, seed) for graph in self._job.tests]
        self._share_weights()
        for path in self._job.weight_paths():
            for net in (self.net, *(test for test in self.test_nets if test.params.keys() - self.net.params.keys())):
                net.copy_from(path)
        engine = self.net._engine
        self._callbacks: list[tuple[Callback, Callback]] = []
        self._updater = Updater(self.param, engine.plan.params, engine.param_list, keep_steps=True)
        self._writer = ScriptWriter(self._job.snapshots, engine)
        self._loop = self._assemble(seed, secrets.token_hex(8))

    def _assemble(self, seed: int, run_id: str) -> loop.Solver:
        engine, world = self.net._engine, World(runtime.HOST)
        engine.reader.reseed(seed)
        tests = []
        for index, test in enumerate(net._engine for net in self.test_nets):
            test.reader.reseed(seed)
            batches = None if self.param.test_each_epoch else self.param.test_iter[index]
            budget = MemoryBudget(test.plan, 0, world, None, reduced_precision=False)
            tests.append(ValidationPass(test, test.reader.streams, batches, world, budget))
        training = _ThroughBlobs(engine, self._callbacks)
        solver = loop.Solver(self.param, training, tests, self._updater, self._writer, world, seed, run_id)
        solver.listeners.append(CaffeLog(solver, runtime.log))
        return solver

    def _share_weights(self) -> None:
        """Before every run, as the script may have given either net other memory since the last."""
        for test in self.test_nets:
            test._engine.share_weights_of(self.net._engine)

    @property
    def iter(self) -> int:
        return self._loop.iteration

    @property
    def lr(self) -> float:
        """The rate of the next update."""
        return copy.copy(self._loop.schedule).advance(self.iter)

    def step(self, iterations: int) -> None:
        """Tests, displays and snapshots when they are due. It does not stop at max_iter."""
        self._share_weights()
        self._loop.step(iterations)

    def solve(self, resume_file: StrPath | None = None) -> None:
        if not self.param.max_iter:
            raise self._job.solver.origin.at("max_iter").error("max_iter is missing or 0, so nothing would be learnt")
        if resume_file:
            self.restore(resume_file)
        self._share_weights()
        self._loop.solve()

    def apply_update(self) -> None:
        """One update from the diffs as they are, for a script that runs forward and backward itself."""
        self._updater.apply(self._loop.next_rate(), self.iter)
        self._loop.iteration += 1

    def add_callback(self, on_start: Callback, on_gradients_ready: Callback) -> None:
        self._callbacks.append((on_start, on_gradients_ready))

    def snapshot(self) -> None:
        self._loop.snapshot()

    def restore(self, state_file: StrPath) -> None:
        engine = self.net._engine
        snapshot = load_snapshot(Path(state_file), engine.plan)
        check_history(self._job, engine.plan, snapshot)
        engine.assign(snapshot.weights.values)
        self._updater.load_history(snapshot.state.history)
        if (run := snapshot.state.header.run).HasField("seed"):  # Caffe's own snapshots have none
            self._loop = self._assemble(run.seed, run.run_id)
        self._loop.restore(snapshot.state.header)


def _net(graph: Graph, seed: int) -> Net:
    return Net._around(Engine(plan_trusted(graph), None, seed))


def get_solver(solver_file: StrPath) -> Solver:
    return Solver(solver_file)


class SGDSolver(Solver):
    _type = "SGD"


class NesterovSolver(Solver):
    _type = "Nesterov"


class AdaGradSolver(Solver):
    _type = "AdaGrad"


class RMSPropSolver(Solver):
    _type = "RMSProp"


class AdaDeltaSolver(Solver):
    _type = "AdaDelta"


class AdamSolver(Solver):
    _type = "Adam"
