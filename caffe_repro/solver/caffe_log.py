"""A run in Caffe's own words, which log parsers and plotting scripts rely on to the letter."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from caffe_repro.net.plan import Plan
from caffe_repro.solver import events
from caffe_repro.solver.loop import Solver


def output_lines(plan: Plan, outputs: Mapping[str, Sequence[float]]) -> Iterator[str]:
    """One for each element of each output."""
    for output in plan.graph.outputs:
        weight = plan.loss_weights.get(output)
        for value in outputs.get(output.name, ()):
            yield f"{output.name} = {value:g}" + (f" (* {weight:g} = {weight * value:g} loss)" if weight else "")


class CaffeLog:
    """A listener."""

    def __init__(self, solver: Solver, say: Callable[[str], object]):
        self._settings, self._files, self._say = solver.settings, solver.writer.files, say
        self._train_plan, self._test_plans = solver.training.net.plan, [test.net.plan for test in solver.tests]
        self._last_display = time.perf_counter(), solver.iteration
        self._held_back: list[str] = []

    def __call__(self, event: events.Event) -> None:
        for line in self._lines(event):
            self._say(line)

    def _lines(self, event: events.Event) -> Iterator[str]:
        settings = self._settings
        match event:
            case events.Started():
                yield f"Solving {self._train_plan.graph.name}"
                yield f"Learning Rate Policy: {'plateau' if settings.HasField('plateau') else settings.lr_policy}"
            case events.RateStepped() if settings.lr_policy == "multistep":
                status = f"MultiStep Status: Iteration {event.iteration}, step = {event.step}"
                if settings.display and event.iteration % settings.display == 0:
                    self._held_back.append(status)  # it stands between the outputs and the rate
                else:
                    yield status
            case events.Trained() if event.is_displayed:
                yield from self._display(event)
            case events.Testing():
                yield f"Iteration {event.iteration}, Testing net (#{event.net})"
            case events.Tested():
                if settings.test_compute_loss:
                    yield f"Test loss: {event.loss:g}"
                yield from _numbered("Test", output_lines(self._test_plans[event.net], event.outputs))
            case events.Saving():
                weights, state = self._files.paths(event.iteration)
                kind = "HDF5" if self._files.hdf5 else "binary proto"
                yield f"Snapshotting to {kind} file {weights}"
                yield f"Snapshotting solver state to {kind} file {state}"
            case events.Ended():
                yield "Optimization stopped early." if event.outcome == "stopped" else "Optimization Done."

    def _display(self, event: events.Trained) -> Iterator[str]:
        if event.rate is None:
            yield f"Iteration {event.iteration}, loss = {event.loss:g}"
            return
        (then, before), now = self._last_display, time.perf_counter()
        self._last_display = now, event.iteration
        pace = f"{(event.iteration - before) / (now - then):g} iter/s, {now - then:g}s/{self._settings.display} iters"
        yield f"Iteration {event.iteration} ({pace}), loss = {event.loss:g}"
        yield from _numbered("Train", output_lines(self._train_plan, event.outputs))
        yield from self._held_back
        self._held_back.clear()
        yield f"Iteration {event.iteration}, lr = {event.rate:g}"


def _numbered(net: str, lines: Iterator[str]) -> Iterator[str]:
    return (f"    {net} net output #{number}: {line}" for number, line in enumerate(lines))
