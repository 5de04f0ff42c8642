"""The snapshots under one prefix: their names, their safety, and finding the one to resume."""

import glob
import itertools
import logging
import re
import shutil
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import filelock

from caffe_repro.errors import CaffeReproError, counted, some_of
from caffe_repro.files import PARTIAL_SUFFIX, os_errors
from caffe_repro.net.matching import Match, match_weights
from caffe_repro.net.memory import format_bytes
from caffe_repro.net.plan import Plan
from caffe_repro.proto.blobs import Floats
from caffe_repro.proto.solver_state import StoredState, read_state
from caffe_repro.proto.weights import read_weights

log = logging.getLogger(__name__)

STATE_VERSION = 1


@dataclass(frozen=True)
class Snapshot:
    path: Path
    state: StoredState
    weights: Match


def checksum(values: Sequence[Floats]) -> int:
    crc = 0
    for array in values:
        crc = zlib.crc32(array.ravel().data, crc)
    return crc


def load_snapshot(path: Path, plan: Plan) -> Snapshot:
    """Takes the weights beside the state before those at the path that it names, since folders get moved."""
    state = read_state(path)
    run, named = state.header.run, Path(state.header.learned_net)
    if run.format_version > STATE_VERSION:
        raise CaffeReproError("a newer caffe-repro wrote this snapshot", path, hint="upgrade caffe-repro")
    twin = path.with_name(path.name.replace(".solverstate", ".caffemodel"))
    candidates = [file for file in dict.fromkeys([twin, path.parent / named.name, named]) if file != path]
    present = [file for file in candidates if file.is_file()]
    for file in present:
        match = match_weights(plan, [read_weights(file)])
        values = [match.values[index] for index in range(len(plan.params))]
        if not run.HasField("weights_checksum") or checksum(values) == run.weights_checksum:
            return Snapshot(path, state, match)
    if present:
        raise CaffeReproError(f"the weights in {some_of(present)} are not those that were saved with it", path)
    raise CaffeReproError(f"its weights were not found; tried {some_of(candidates)}", path)


@dataclass(frozen=True)
class SnapshotFiles:
    prefix: str
    hdf5: bool = False

    @property
    def folder(self) -> Path:
        return Path(f"{self.prefix}_").parent

    @property
    def stem(self) -> str:
        return Path(f"{self.prefix}_").name[:-1]

    @property
    def staging(self) -> Path:
        """Where a snapshot is written until both of its files are whole."""
        return self.folder / f".{self.stem}_snapshot{PARTIAL_SUFFIX}"

    def paths(self, iteration: int) -> tuple[Path, Path]:
        """The weights and the state."""
        base, suffix = f"{self.prefix}_iter_{iteration}", ".h5" if self.hdf5 else ""
        return Path(f"{base}.caffemodel{suffix}"), Path(f"{base}.solverstate{suffix}")

    def existing(self) -> dict[int, list[Path]]:
        """By iteration, oldest first. A state comes before its weights, which is the safe order to delete in."""
        pattern = re.compile(re.escape(self.stem) + r"_iter_([0-9]+)\.(caffemodel|solverstate)(\.h5)?")
        found: dict[int, list[Path]] = {}
        for path in sorted(self.folder.glob(f"{glob.escape(self.stem)}_iter_*"), reverse=True):
            if name := pattern.fullmatch(path.name):
                found.setdefault(int(name[1]), []).append(path)
        return dict(sorted(found.items()))

    def newest_whole(self, plan: Plan) -> Snapshot | None:
        states = [files[0] for files in self.existing().values() if ".solverstate" in files[0].suffixes]
        faults = []
        for state in reversed(states):
            try:
                snapshot = load_snapshot(state, plan)
            except CaffeReproError as fault:
                faults.append(fault)
                continue
            for passed_over in faults:
                log.warning("passing over %s: %s", passed_over.where, passed_over.problem)
            return snapshot
        if faults:
            raise faults[0]
        return None

    def of_other_runs(self, run_id: str | None) -> list[Path]:
        """Everything, for a new run. Otherwise the snapshots whose state shows that they are not this run's."""
        others = []
        for files in self.existing().values():
            owner = run_id
            with suppress(CaffeReproError):
                if ".solverstate" in files[0].suffixes:
                    owner = read_state(files[0], with_history=False).header.run.run_id
            if run_id is None or owner != run_id:
                others += files
        return others

    def move_aside(self, paths: Sequence[Path], reason: str) -> None:
        folders = (self.folder / f"{self.stem}_replaced_{number}" for number in itertools.count(1))
        folder = next(folder for folder in folders if not any((folder / path.name).exists() for path in paths))
        folder.mkdir(exist_ok=True)
        for path in paths:
            path.replace(folder / path.name)
        log.warning("%s %s, so it has been moved to %s", some_of(paths, 2), reason, folder)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Proves that the folder can be written, and keeps a second run out of it."""
        lock = filelock.FileLock(self.folder / f".{self.stem}.lock", blocking=False)
        with os_errors("write snapshots here", self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except filelock.Timeout:
                raise CaffeReproError("another run is writing snapshots here", self.prefix, "give --out DIR") from None
        try:
            with os_errors("write snapshots here", self.folder):
                self._clear_staging()
                self.staging.mkdir()
                self.staging.rmdir()
            yield
        finally:
            lock.release()

    def _clear_staging(self) -> None:
        """A run that was killed between its two renames left a whole state here; anything else is rubbish."""
        left = list(self.staging.glob("*"))
        if len(left) == 1 and not left[0].name.startswith(".") and ".solverstate" in left[0].suffixes:
            left[0].replace(self.folder / left[0].name)
        shutil.rmtree(self.staging, ignore_errors=True)

    def check_room(self, count: int, bytes_each: int) -> None:
        free = shutil.disk_usage(self.folder).free
        if count * bytes_each > free:
            raise CaffeReproError(
                f"{counted(count, 'snapshot')} of {format_bytes(bytes_each)} would take "
                f"{format_bytes(count * bytes_each)} of disk, and {format_bytes(free)} is free",
                self.folder,
                hint="give --keep N to keep only the newest, or --out DIR on a larger disk",
            )
