"""`caffe train`: the usual training run, with Caffe's choice of device and Caffe's log."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from caffe_repro.layers.python_layer import python_layers_allowed
from caffe_repro.proto.prototxt import read_solver
from caffe_repro.solver import events
from caffe_repro.solver.caffe_log import CaffeLog
from caffe_repro.solver.job import Job, TrainOptions, make_job
from caffe_repro.solver.loop import Solver
from caffe_repro.solver.signals import DEFAULT_EFFECTS, Effect
from caffe_repro.workflows.training import train, world_for

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CaffeRun:
    solver: Path
    options: TrainOptions
    level: int | None  # of the train net, as are the stages
    stages: Sequence[str]
    effects: Mapping[str, Effect]
    allow_python: bool = False
    notes: Sequence[str] = ()

    def train(self) -> None:
        job = self._job()

        @contextmanager
        def watch(solver: Solver) -> Iterator[events.Listener]:
            for path in () if solver.iteration else job.weight_paths():
                log.info("Finetuning from %s", path)
            log.info("Starting Optimization")
            yield CaffeLog(solver, log.info)

        with python_layers_allowed(self.allow_python), world_for(job) as world:
            result = train(job, world, watch, effects={**DEFAULT_EFFECTS, **self.effects})
        if result.outcome == "stopped":
            log.info("To go on, give -snapshot %s, or -resume", job.snapshots.paths(result.iteration)[1])
        log.info("Optimization Done.")

    def _job(self) -> Job:
        solver, options, notes = read_solver(self.solver), self.options, list(self.notes)
        settings = solver.definition
        if self.level is not None:
            settings.train_state.level = self.level
        elif settings.train_state.level:
            notes.append(f"train_state has level {settings.train_state.level}; Caffe would drop it, as -level 0 does")
        settings.train_state.stage.extend(self.stages)
        if not (options.device or settings.HasField("solver_mode")):  # although the field's default is GPU
            options = replace(options, device="cpu")
        job = make_job(solver, options)
        return replace(job, notes=[*job.notes, *notes])
