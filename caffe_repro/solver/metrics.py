"""The run's numbers on disk: metrics.jsonl, and TensorBoard's event files on request."""

import json
import math
import time
from pathlib import Path
from typing import Any

from caffe_repro.errors import needs_extra
from caffe_repro.files import os_errors, read_text, write_text
from caffe_repro.solver import events
from caffe_repro.solver.snapshot_files import SnapshotFiles

Record = dict[str, Any]

_METRICS = "metrics.jsonl"


def read_metrics(path: Path) -> list[Record]:
    """Passes over a line that a kill cut short."""
    records = []
    for line in read_text(path).split("\n") if path.exists() else ():
        try:
            record = json.loads(line)
        except ValueError:
            continue
        if isinstance(record, dict):
            records.append(record)
    return records


def run_file(snapshots: SnapshotFiles, name: str) -> Path:
    """`name` in the snapshots' folder; with the prefix in front if another run has the plain names."""
    plain = snapshots.folder / _METRICS
    is_taken = plain.exists() and any(record.get("run") != snapshots.stem for record in read_metrics(plain)[:1] or [{}])
    is_taken |= not plain.exists() and (snapshots.folder / "report.html").exists()
    is_prefixed = is_taken or (snapshots.folder / f"{snapshots.stem}_{_METRICS}").exists()
    return snapshots.folder / (f"{snapshots.stem}_{name}" if is_prefixed else name)


class Speedometer:
    """Samples per second between readings, with the time spent testing left out."""

    def __init__(self) -> None:
        self._mark: tuple[float, int] | None = None
        self._test_started = 0.0

    def note_tests(self, event: events.Event) -> None:
        if isinstance(event, events.Testing):
            self._test_started = time.perf_counter()
        elif isinstance(event, events.Tested) and self._mark:
            self._mark = self._mark[0] + time.perf_counter() - self._test_started, self._mark[1]

    def read(self, event: events.Trained) -> float | None:
        before, self._mark = self._mark, (time.perf_counter(), event.samples)
        if before is None or event.rate is None or event.samples == before[1]:
            return None
        return (event.samples - before[1]) / (self._mark[0] - before[0])


class MetricsLog:
    """A listener. A resumed run replaces the lines that came after its snapshot."""

    def __init__(self, snapshots: SnapshotFiles, tensorboard: bool = False):
        self.path, self._run = run_file(snapshots, _METRICS), snapshots.stem
        self._board_folder = run_file(snapshots, "tensorboard")
        self._board: Any = None
        self._board_class: Any = None
        if tensorboard:
            with needs_extra("tensorboard"):
                import tensorboard as _  # noqa: F401 - torch's own error would not name the package
                from torch.utils.tensorboard import SummaryWriter
            self._board_class = SummaryWriter
        self._speedometer = Speedometer()

    def __call__(self, event: events.Event) -> None:
        self._speedometer.note_tests(event)
        match event:
            case events.Started():
                kept = [r for r in read_metrics(self.path) if r.get("iteration", math.inf) < event.iteration]
                first = {"kind": "start", "iteration": event.iteration, "run": self._run}
                write_text(self.path, "".join(json.dumps(record) + "\n" for record in [*kept, first]))
                if self._board_class:
                    self._board = self._board_class(self._board_folder, purge_step=event.iteration)
            case events.Trained() if event.is_displayed:
                speed = self._speedometer.read(event)
                self._add("train", event, {"loss": event.loss, "lr": event.rate, "images_per_second": speed})
            case events.Tested():
                self._add("test", event, {"loss": event.loss}, net=event.net)
            case events.Ended() if self._board:
                self._board.close()

    def _add(self, kind: str, event: events.Trained | events.Tested, own: Record, net: int | None = None) -> None:
        outputs = {name: values[0] for name, values in event.outputs.items() if len(values) == 1}
        numbers = {name: value for name, value in (outputs | own).items() if value is not None and math.isfinite(value)}
        place: Record = {"kind": kind, "iteration": event.iteration, "epoch": round(event.epoch, 4)}
        if net is not None:
            place["net"] = net
        with os_errors("write", self.path), self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(place | {n: v for n, v in numbers.items() if n not in place}) + "\n")
        for name, value in numbers.items() if self._board else ():
            self._board.add_scalar(f"{name}/{kind}{net or ''}", value, event.iteration)
