"""Caffe's solver loop."""

import logging
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from caffe_repro.data.sampling import derived_seed
from caffe_repro.errors import CaffeReproError
from caffe_repro.fast.world import World
from caffe_repro.proto import schema
from caffe_repro.proto.schema import Message
from caffe_repro.solver import events
from caffe_repro.solver.health import divergence_error
from caffe_repro.solver.rates import Schedule
from caffe_repro.solver.signals import Requests
from caffe_repro.solver.snapshot_files import STATE_VERSION
from caffe_repro.solver.snapshot_writer import SnapshotWriter
from caffe_repro.solver.streams import Streams
from caffe_repro.solver.training_pass import Outputs, TrainingPass
from caffe_repro.solver.updates import Updater
from caffe_repro.solver.validation_pass import Scores, ValidationPass

log = logging.getLogger(__name__)

_GPU_ITERATIONS_BETWEEN_SYNCS = 20


@dataclass(eq=False)
class Solver:
    settings: Message
    training: TrainingPass
    tests: Sequence[ValidationPass]
    updater: Updater
    writer: SnapshotWriter
    world: World
    seed: int
    run_id: str
    listeners: list[events.Listener] = field(default_factory=list)
    requests: Requests = field(default_factory=Requests)
    iteration: int = 0  # updates done

    def __post_init__(self) -> None:
        self.schedule = Schedule(self.settings)
        self._recent_losses: deque[float] = deque(maxlen=self.settings.average_loss)
        self._unread_losses: list[Tensor] = []  # still on the device
        self._saved_at: int | None = None
        self._stopping = False  # agreed by all processes, unlike the request

    def solve(self) -> events.Outcome:
        """Trains to the end, and takes Caffe's closing steps: a snapshot, a last display and a last test."""
        settings = self.settings
        self._tell(events.Started(self.iteration, settings.max_iter))
        self.step(settings.max_iter - self.iteration)
        outcome: events.Outcome = "stopped" if self._stopping else "plateau" if self._at_last_plateau else "finished"
        if (settings.snapshot_after_train or outcome == "stopped") and self._saved_at != self.iteration:
            self.snapshot()
        if outcome == "finished":
            if self._is_due(settings.display):
                self._settle(self._run_pass(backward=False), None)
            if settings.test_each_epoch or self._is_test_due():
                self._test(is_closing=True)
        self.wait_for_snapshot()
        self._tell(events.Ended(self.iteration, outcome))
        return outcome

    def step(self, iterations: int) -> None:
        """Tests, displays and snapshots when they are due."""
        settings, first, last = self.settings, self.iteration, self.iteration + iterations - 1
        while self.iteration <= last and not self._at_last_plateau:
            try:
                if self._is_test_due():
                    self._test()
                if self._stopping or self._at_last_plateau:
                    return
                self.training.net.zero_grad()
                outputs = self._run_pass()
            except Exception:
                # Such as one bad image. The weights are as the last update left them, and may be days of work.
                if self.iteration > first and self._saved_at != self.iteration:
                    self.snapshot()
                    self.wait_for_snapshot()
                    log.warning("the run is saved at iteration %d; mend the fault below, and resume", self.iteration)
                raise
            rate = self.next_rate()
            saving = bool(settings.snapshot) and (self.iteration + 1) % settings.snapshot == 0
            if saving or self.iteration == last or self._is_sync_due():
                saving |= self._settle(outputs, rate)
            self.updater.apply(rate, self.iteration)
            self.iteration += 1
            if saving:
                self.snapshot()
            if self._stopping:
                return

    def next_rate(self) -> float:
        """Call it once for each update."""
        step, rate = self.schedule.step, self.schedule.advance(self.iteration)
        if self.schedule.step != step:
            self._tell(events.RateStepped(self.iteration, self.schedule.step))
        return rate

    def _run_pass(self, backward: bool = True) -> Outputs:
        self._reseed(0)
        loss, outputs = self.training.run(self.settings.iter_size if backward else 1, backward)
        self._unread_losses.append(loss)
        return outputs

    def _reseed(self, stream: int) -> None:
        """Dropout then depends on the iteration alone, and there is no generator state to save."""
        device = self.world.device
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        generator.manual_seed(derived_seed(self.seed, self.iteration, self.world.rank, stream))

    def _is_due(self, interval: int) -> bool:
        return interval > 0 and self.iteration % interval == 0

    def _is_sync_due(self) -> bool:
        """Reading a loss makes the host wait for the GPU, so losses are read in bunches."""
        if self.world.device.type == "cpu" or self._is_due(self.settings.display):
            return True
        is_asked = self.world.size == 1 and (self.requests.stop or self.requests.snapshot)
        return is_asked or len(self._unread_losses) >= _GPU_ITERATIONS_BETWEEN_SYNCS

    def _settle(self, outputs: Outputs, rate: float | None) -> bool:
        """Reads the waiting losses and agrees on the requests. Returns whether a snapshot was asked for."""
        wants_snapshot, self.requests.snapshot = self.requests.snapshot, False
        flags = torch.tensor([self.requests.stop, wants_snapshot], dtype=torch.float32, device=self.world.device)
        *sums, stop, snapshot = self.world.summed(torch.cat([torch.stack(self._unread_losses), flags])).tolist()
        self._unread_losses.clear()
        for iteration, total in enumerate(sums, start=self.iteration + 1 - len(sums)):
            if not math.isfinite(total):
                self.wait_for_snapshot()
                inputs = self.training.last_inputs if iteration == self.iteration else None
                raise divergence_error(self.training.net, inputs, iteration, total)
            self._recent_losses.append(total / self.world.size)
        self._stopping = stop > 0
        self._tell_if_saved(wait=False)
        self._tell(
            events.Trained(
                self.iteration,
                self._is_due(self.settings.display),
                self._epoch(),
                next(iter(self.training.streams.positions), 0),
                rate,
                sum(self._recent_losses) / len(self._recent_losses),
                {name: output.flatten().tolist() for name, output in outputs.items()},
            )
        )
        return snapshot > 0

    def _epoch(self, iterations_ago: int = 0) -> float:
        streams = self.training.streams
        if not streams.feeds:
            return 0.0
        per_iteration = self.training.batch_sizes[0] * self.settings.iter_size
        return (streams.positions[0] - iterations_ago * per_iteration) / len(streams.feeds[0])

    def _is_test_due(self) -> bool:
        if self.iteration == 0:
            return self.settings.test_initialization
        if self.settings.test_each_epoch:
            return int(self._epoch()) > int(self._epoch(iterations_ago=1))
        return self._is_due(self.settings.test_interval)

    def _test(self, is_closing: bool = False) -> None:
        """A round counts only once it is whole, so that a run that stops in the middle repeats it exactly."""
        positions = [list(test.streams.positions) for test in self.tests]
        results: list[Scores] = []
        try:
            for index, test in enumerate(self.tests):
                self._tell(events.Testing(self.iteration, index))
                self._reseed(index + 1)
                if (scores := test.run(lambda: self.requests.stop)) is None:
                    self._stopping = True
                    return
                results.append(scores)
                self._tell(events.Tested(self.iteration, index, self._epoch(), scores.loss, scores.outputs))
        finally:
            if len(results) < len(self.tests):
                for undone, before in zip(self.tests, positions, strict=True):
                    undone.streams.positions = before
        if (plateau := self.schedule.plateau) and not is_closing:
            first = results[0]
            # Whole epochs when tests follow them: a batch that straddles two must not cost an epoch of patience.
            epoch = int(self._epoch()) if self.settings.test_each_epoch else self._epoch()
            plateau.observe(first.outputs[plateau.options.metric][0], epoch, first.chance, first.samples)
            if plateau.state.finished:
                self._saved_at = None  # a snapshot of this iteration does not know that yet

    @property
    def _at_last_plateau(self) -> bool:
        return self.schedule.plateau is not None and self.schedule.plateau.state.finished

    def snapshot(self) -> None:
        self._saved_at = self.iteration
        if self.world.is_leader:
            self.wait_for_snapshot()
            self._tell(events.Saving(self.iteration))
            self.writer.start(self._state(), self.updater.history, self.settings.snapshot_diff)

    def wait_for_snapshot(self) -> None:
        self._tell_if_saved(wait=True)

    def _tell_if_saved(self, wait: bool) -> None:
        if saved := self.writer.finished(wait):
            self._tell(saved)

    def _tell(self, event: events.Event) -> None:
        for listener in self.listeners:
            listener(event)

    @property
    def _streams(self) -> list[Streams]:
        return [self.training.streams, *(test.streams for test in self.tests)]

    def _state(self) -> Message:
        run = schema.RunState(
            format_version=STATE_VERSION,
            run_id=self.run_id,
            seed=self.seed,
            solver_type=self.settings.type,
            data_position=[position for streams in self._streams for position in streams.positions],
            recent_loss=self._recent_losses,
            plateau=self.schedule.plateau.state if self.schedule.plateau else None,
        )
        return schema.SolverState(iter=self.iteration, current_step=self.schedule.step, run=run)

    def restore(self, state: Message) -> None:
        """Everything but the weights and the history."""
        self.iteration, self.schedule.step = state.iter, state.current_step
        self._recent_losses.clear()
        self._recent_losses.extend(state.run.recent_loss)
        if self.schedule.plateau:
            known = state.run.HasField("plateau")
            self.schedule.plateau.state = state.run.plateau if known else schema.PlateauState(drops=state.current_step)

        # Caffe's own states hold no positions, but the train net's follows from the iteration.
        positions = list(state.run.data_position) or [
            state.iter * self.settings.iter_size * batch for batch in self.training.batch_sizes
        ]
        if len(positions) < len(self.training.streams.positions):
            raise CaffeReproError("the snapshot was made with a net that has other data layers")
        for streams in self._streams:
            streams.positions = [positions.pop(0) if positions else 0 for _ in streams.positions]
        self.training.restart()
