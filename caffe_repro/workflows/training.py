"""One training run, with its metrics and its report."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from caffe_repro.errors import counted
from caffe_repro.fast.precision import Precision
from caffe_repro.fast.world import World, joined_world
from caffe_repro.reports.document import Cell, Document
from caffe_repro.reports.to_html import write_html
from caffe_repro.reports.training import training_document
from caffe_repro.solver import events
from caffe_repro.solver.assembly import device_name, open_solver, precision_for
from caffe_repro.solver.job import Job
from caffe_repro.solver.loop import Solver
from caffe_repro.solver.metrics import MetricsLog, read_metrics, run_file
from caffe_repro.solver.signals import DEFAULT_EFFECTS, Effect, signals_into

log = logging.getLogger(__name__)

Watcher = Callable[[Solver], AbstractContextManager[events.Listener]]

_SECONDS_BETWEEN_REPORTS = 60
_OUTCOMES = {"finished": "finished", "plateau": "finished at the last plateau", "stopped": "stopped early"}


@dataclass(frozen=True)
class TrainResult:
    outcome: events.Outcome
    iteration: int
    weights: Path  # of the last iteration; absent if the solver asks for no final snapshot
    report: Path | None = None  # the leader's
    document: Document | None = None


@contextmanager
def world_for(job: Job) -> Iterator[World]:
    with joined_world(device_name(job.settings, job.options.device)) as world:
        yield world


def train(
    job: Job,
    world: World,
    watch: Watcher | None = None,
    tensorboard: bool = False,
    effects: Mapping[str, Effect] = DEFAULT_EFFECTS,
) -> TrainResult:
    """`watch` makes a listener that shows progress."""
    precision = precision_for(job, world.device)
    log.info("Training in %s on %s", precision, world.describe())
    for note in job.notes:
        log.info("%s", note)
    with ExitStack() as stack:
        solver = stack.enter_context(open_solver(job, world))
        stack.enter_context(signals_into(solver.requests, effects))
        _log_setup(solver)
        reporter = None
        if world.is_leader:
            reporter = _Reporter(job, solver, precision, MetricsLog(job.snapshots, tensorboard))
            solver.listeners += [reporter.metrics, reporter, *([stack.enter_context(watch(solver))] if watch else [])]
        outcome = solver.solve()
    weights = job.snapshots.paths(solver.iteration)[0]
    if reporter is None:
        return TrainResult(outcome, solver.iteration, weights)
    return TrainResult(outcome, solver.iteration, weights, reporter.path, reporter.document)


def _log_setup(solver: Solver) -> None:
    training = solver.training
    log.info("%s, seed %d", counted(training.net.plan.param_count, "parameter"), solver.seed)
    for feed, batch in zip(training.streams.feeds, training.batch_sizes, strict=True):
        classes = f" in {counted(len(feed.class_names), 'class')}" if feed.class_names else ""
        samples = counted(len(feed), "training sample")
        log.info("%s%s, %d per update", samples, classes, batch * solver.settings.iter_size)


class _Reporter:
    """A listener that keeps report.html current while the run goes on."""

    def __init__(self, job: Job, solver: Solver, precision: Precision, metrics: MetricsLog):
        self.metrics, self.path = metrics, run_file(job.snapshots, "report.html")
        self.document: Document | None = None
        self._solver, self._precision, self._written_at = solver, precision, time.monotonic()
        nodes = (node for graph in (job.train, *job.tests) for node in graph.nodes if node.type == "Accuracy")
        self._accuracies = list(dict.fromkeys(node.tops[0].name for node in nodes))

    def __call__(self, event: events.Event) -> None:
        if isinstance(event, events.Ended):
            self._write(_OUTCOMES[event.outcome])
        elif isinstance(event, events.Tested) and time.monotonic() - self._written_at > _SECONDS_BETWEEN_REPORTS:
            self._write("running")

    def _write(self, state: str) -> None:
        solver, net = self._solver, self._solver.training.net
        facts: dict[str, Cell] = {
            "Iterations": f"{solver.iteration:,}, {state}",
            "Parameters": net.plan.param_count,
            "Arithmetic": f"{self._precision} on {solver.world.describe()}",
            "Seed": str(solver.seed),
        }
        self.document = training_document(net, read_metrics(self.metrics.path), facts, self._accuracies)
        write_html(self.document, self.path)
        self._written_at = time.monotonic()
