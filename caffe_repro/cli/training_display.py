"""Training progress: a live bar on a terminal, and plain lines when piped."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from caffe_repro.cli.console import SECONDS_BETWEEN_PLAIN_LINES, stderr_console
from caffe_repro.solver import events
from caffe_repro.solver.loop import Solver
from caffe_repro.solver.metrics import Speedometer

log = logging.getLogger(__name__)

_SECONDS_PER_SPEED_READING = 2


@contextmanager
def watch(solver: Solver) -> Iterator[events.Listener]:
    columns = (MofNCompleteColumn(), BarColumn(bar_width=None), TextColumn("{task.description}", markup=False))
    bar = Progress(*columns, console=stderr_console(), transient=True, expand=True) if sys.stderr.isatty() else None
    with bar or nullcontext():
        yield _Display(solver, bar)


class _Display:
    def __init__(self, solver: Solver, bar: Progress | None):
        self._bar, self._last = bar, solver.settings.max_iter
        self._task = bar.add_task("starting", total=self._last, completed=solver.iteration) if bar else None
        self._may_end_sooner = solver.schedule.plateau is not None
        self._speedometer, self._speed = Speedometer(), ""
        self._first: tuple[float, int] | None = None  # the time and iteration of the first step, which is slow
        self._line_at = self._speed_at = time.monotonic()

    def __call__(self, event: events.Event) -> None:
        self._speedometer.note_tests(event)
        match event:
            case events.Trained() if event.rate is not None:
                self._show(event)
            case events.Tested():
                which = f"test net {event.net}" if event.net else "validation"
                log.info("Iteration %d, epoch %.1f, %s: %s", event.iteration, event.epoch, which, _scores(event))
            case events.Saved():
                log.info("Saved %s", event.weights)

    def _show(self, event: events.Trained) -> None:
        now = time.monotonic()
        is_first, self._first = self._first is None, self._first or (now, event.iteration)
        if is_first or not self._speed or now - self._speed_at > _SECONDS_PER_SPEED_READING:
            speed, self._speed_at = self._speedometer.read(event), now
            self._speed = f", {speed:,.{0 if speed >= 100 else 1}f} images/s" if speed else ""
        status = f"{_scores(event)}, lr {event.rate:.3g}{self._speed}"
        if done := event.iteration - self._first[1]:
            left = timedelta(seconds=round((now - self._first[0]) / done * (self._last - event.iteration - 1)))
            status += f", {'at most ' if self._may_end_sooner else ''}{left} left"
        if self._bar and self._task is not None:
            self._bar.update(self._task, completed=event.iteration + 1, description=status)
        elif event.is_displayed or now - self._line_at > 3 * SECONDS_BETWEEN_PLAIN_LINES:
            log.info("Iteration %d of %d: %s", event.iteration, self._last, status)
            self._line_at = now


def _scores(event: events.Trained | events.Tested) -> str:
    scalars = {name: values[0] for name, values in event.outputs.items() if len(values) == 1 and name != "loss"}
    return ", ".join(f"{name} {value:.4f}" for name, value in {"loss": event.loss, **scalars}.items())
