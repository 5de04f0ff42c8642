"""Snapshots for a script's solver, which holds no lock between them and expects each file as soon as it asks."""

from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from caffe_repro.files import os_errors
from caffe_repro.net.module import Net
from caffe_repro.proto.schema import Message
from caffe_repro.solver.snapshot_files import SnapshotFiles
from caffe_repro.solver.snapshot_writer import SnapshotWriter


class ScriptWriter(SnapshotWriter):
    """Another run's snapshot of the same name is moved aside: an error here would lose this run's work instead."""

    def __init__(self, files: SnapshotFiles, net: Net):
        super().__init__(files, net)
        self._own: set[tuple[Path, int, int]] = set()

    def start(self, header: Message, history: Sequence[Tensor], with_diffs: bool) -> None:
        paths = self.files.paths(header.iter)
        with self.files.claimed(), os_errors("write snapshots here", self.files.folder):
            if others := [path for path in paths if path.exists() and _identity(path) not in self._own]:
                self.files.move_aside(others, "is another run's snapshot")
            super().start(header, history, with_diffs)
            self.finished(wait=True)
            self._own.update(map(_identity, paths))


def _identity(path: Path) -> tuple[Path, int, int]:
    status = path.stat()
    return path, status.st_ino, status.st_mtime_ns
