"""LMDB databases in Caffe's layout, and the note that we keep inside the ones we make."""

import json
import os
import threading
import weakref
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import lmdb
import psutil

from caffe_repro.data import datum
from caffe_repro.data.images import Color, Image
from caffe_repro.data.records import Records
from caffe_repro.errors import CaffeReproError, Location
from caffe_repro.files import os_errors, read_text

DATA_FILE, NOTE_FILE = "data.mdb", "caffe_repro.json"

_NOTE_VERSION = 1
_CAFFE_LMDB_VERSION = 0  # Caffe cannot open the newer on-disk format
_BYTES_PER_COMMIT = 32 * 2**20

# LMDB allows a process one handle per database. Ours take no locks, so a forked child may share them.
_environments: weakref.WeakValueDictionary[tuple[int, int], "_Environment"] = weakref.WeakValueDictionary()
_one_at_a_time = threading.Lock()


class _Environment:
    def __init__(self, path: Path, shuffled: bool):
        file = path / DATA_FILE
        size = file.stat().st_size
        # Without read-ahead each page is a wait for the disk. It is wasted only on random reads that cannot be cached.
        reads_ahead = not shuffled or size < psutil.virtual_memory().total / 2
        # No lock file, so read-only folders work. Given the folder, lmdb would still remember the inode of Caffe's
        # lock file, and once that is deleted, refuse any database that is given the same one.
        self.handle = lmdb.open(str(file), subdir=False, readonly=True, lock=False, readahead=reads_ahead, map_size=0)
        # Reading past the end of a cut file would kill the process with SIGBUS.
        needed = (self.handle.info()["last_pgno"] + 1) * self.handle.stat()["psize"]
        if size < needed:
            self.handle.close()
            raise CaffeReproError(f"the database is cut short: {size:,} of {needed:,} bytes", path)


@contextmanager
def _lmdb_errors(verb: str, path: Path) -> Iterator[None]:
    try:
        with os_errors(verb, path):
            yield
    except lmdb.Error as error:
        raise CaffeReproError(f"cannot {verb}: {error}", path) from error


class Database(Records):
    """Records in key order, as Caffe reads them. Only the keys are held in memory."""

    def __init__(self, path: Path, shuffled: bool = False):
        """`shuffled` says that it will be read in a random order."""
        self.path = path
        self._keys: list[bytes] = []
        with _lmdb_errors("read the database", path), _one_at_a_time:
            status = (path / DATA_FILE).stat()
            identity = (status.st_dev, status.st_ino)
            self._environment = _environments[identity] = _environments.get(identity) or _Environment(path, shuffled)
            self._length: int = self._environment.handle.stat()["entries"]
        if not self._length:
            raise CaffeReproError("this database has no records", path)
        note = _read_note(path / NOTE_FILE)
        self.class_names = tuple(note.get("class_names", ()))
        self.shrunk_to = note.get("shrunk_to")

    def __reduce__(self) -> tuple[type["Database"], tuple[Path]]:
        return Database, (self.path,)

    def __len__(self) -> int:
        return self._length

    def _scan_keys(self) -> Iterator[bytes]:
        with _lmdb_errors("read the database", self.path), self._environment.handle.begin() as transaction:
            yield from transaction.cursor().iternext(values=False)

    def _key(self, index: int) -> bytes:
        if not index:  # shapes come from the first record, and should not cost a scan of a million keys
            return next(self._scan_keys())
        if not self._keys:
            with _one_at_a_time:
                self._keys = self._keys or list(self._scan_keys())
        return self._keys[index]

    def record(self, index: int) -> bytes:
        key = self._key(index)
        with _lmdb_errors("read the database", self.path), self._environment.handle.begin() as transaction:
            return transaction.get(key, b"")

    def read_planes(self, indices: range, color: Color) -> Iterator[Image]:
        with _lmdb_errors("read the database", self.path), self._environment.handle.begin(buffers=True) as transaction:
            cursor = transaction.cursor()
            cursor.set_key(self._key(indices.start))
            for index, record in zip(indices, cursor.iternext(keys=False), strict=False):
                with self.blaming(index):
                    yield datum.to_planes(datum.parse(record), color)

    def name(self, index: int) -> str:
        return self._key(index).decode(errors="backslashreplace")

    def where(self, index: int) -> Location:
        return Location(self.path, part=f'record "{self.name(index)}"')

    def label(self, index: int) -> int:
        with self.blaming(index):
            return datum.parse(self.record(index)).label

    def read(self, index: int, color: Color = "color") -> tuple[Image, int]:
        with self.blaming(index):
            parsed = datum.parse(self.record(index))
            return datum.to_image(parsed, color), parsed.label


def _read_note(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    try:
        note = json.loads(read_text(path))
        is_newer = note["format_version"] > _NOTE_VERSION
    except (ValueError, KeyError, TypeError) as error:
        raise CaffeReproError(f"the file is damaged: {error}", path) from error
    if is_newer:
        raise CaffeReproError("a newer caffe-repro made this database", path, hint="upgrade caffe-repro")
    return note


def write_note(folder: Path, class_names: Iterable[str], shrunk_to: int | None) -> None:
    note = {"format_version": _NOTE_VERSION, "class_names": list(class_names), "shrunk_to": shrunk_to}
    (folder / NOTE_FILE).write_text(json.dumps(note, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def write_records(folder: Path, records: Iterable[tuple[bytes, bytes]]) -> int:
    """Writes (key, record) pairs that come in key order, and returns how many. Failures are OSErrors."""
    count = 0
    try:
        environment = lmdb.open(str(folder), sync=False, lock=False, lib_version=_CAFFE_LMDB_VERSION)
        with environment, (folder / DATA_FILE).open("rb+") as file, ThreadPoolExecutor(1) as flusher:
            flushed = flusher.submit(os.fsync, file)
            for batch in _commits(records):
                _append(environment, batch)
                count += len(batch)
                if flushed.done():  # the disk works while the images are converted, not after
                    flushed.result()
                    flushed = flusher.submit(os.fsync, file)
            flushed.result()
    except lmdb.Error as error:
        raise OSError(f"{error} (is the disk full?)") from error
    return count


def _commits(records: Iterable[tuple[bytes, bytes]]) -> Iterator[list[tuple[bytes, bytes]]]:
    batch, size = [], 0
    for key, record in records:
        batch.append((key, record))
        size += len(key) + len(record)
        if size >= _BYTES_PER_COMMIT:
            yield batch
            batch, size = [], 0
    yield batch


def _append(environment: Any, batch: list[tuple[bytes, bytes]]) -> None:
    while True:
        try:
            with environment.begin(write=True) as transaction:
                transaction.cursor().putmulti(batch, append=True)
            return
        except lmdb.MapFullError:
            environment.set_mapsize(2 * environment.info()["map_size"])
