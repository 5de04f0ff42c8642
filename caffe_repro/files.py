"""Reading users' files, and writing ours whole or not at all."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import webencodings

from caffe_repro.errors import CaffeReproError, Location, StrPath

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

PARTIAL_SUFFIX = ".partial"


def os_error(verb: str, where: Location | StrPath, error: OSError) -> CaffeReproError:
    return CaffeReproError(f"cannot {verb}: {error.strerror or error}", where)


@contextmanager
def os_errors(verb: str, where: Location | StrPath) -> Iterator[None]:
    """Turns the system's refusal into an error that names the user's path."""
    try:
        yield
    except OSError as error:
        raise os_error(verb, where, error) from error


def read_bytes(path: StrPath) -> bytes:
    with os_errors("read", path):
        return Path(path).read_bytes()


def read_text(path: StrPath) -> str:
    """Honours any BOM and any line ending. Bytes that are not UTF-8 survive as surrogates."""
    try:
        text, _ = webencodings.decode(read_bytes(path), "utf-8", errors="surrogateescape")
    except UnicodeDecodeError as error:
        raise CaffeReproError(f"is not valid {error.encoding} text: {error.reason}", path) from error
    if "\0" in text:
        raise CaffeReproError("is not a text file", path, hint="if it is meant to be, save it as UTF-8")
    return re.sub(r"\r\n?", "\n", text)


def write_text(path: StrPath, text: str) -> None:
    with atomic_output(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="surrogateescape", newline="\n")


def write_array(path: StrPath, array: "ArrayLike") -> None:
    """As .npy, under exactly this name."""
    import numpy as np  # not at the top: gen-prototxt has no time for it

    with atomic_output(path) as partial, partial.open("wb") as file:
        np.save(file, array)


@contextmanager
def atomic_output(path: StrPath) -> Iterator[Path]:
    """Yields a scratch name for a file or folder, which gets the final name only once it is on disk."""
    if Path(path).is_char_device() or Path(path).is_fifo():
        yield Path(path)  # such as /dev/stdout, which must not be replaced
        return
    final = Path(path).resolve()
    partial = final.with_name(f".{final.name}.{os.getpid()}{PARTIAL_SUFFIX}")
    try:
        with os_errors("write", path):
            final.parent.mkdir(parents=True, exist_ok=True)
            yield partial
            for written in partial.iterdir() if partial.is_dir() else [partial]:
                with written.open("rb+") as file:
                    os.fsync(file.fileno())
            partial.replace(final)
    finally:
        if os.path.isdir(partial):  # noqa: PTH112 - unlike Path's, never raises
            shutil.rmtree(partial)
        elif os.path.lexists(partial):
            partial.unlink()
