"""HDF5 files, with our errors. h5py is imported on first use."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffe_repro.errors import CaffeReproError
from caffe_repro.files import atomic_output


@contextmanager
def reading(path: Path, what: str) -> Iterator[Any]:
    import h5py

    try:
        with h5py.File(path, "r", locking=False) as file:
            yield file
    except (OSError, KeyError, ValueError, TypeError, RuntimeError) as error:
        raise CaffeReproError(f"cannot read it as an HDF5 {what}: {error}", path) from error


@contextmanager
def writing(path: Path) -> Iterator[Any]:
    import h5py

    # Through a Python file, so that a full disk is an OSError rather than a fault inside the library.
    with atomic_output(path) as partial, partial.open("w+b") as raw, h5py.File(raw, "w") as file:
        yield file


def arrays_under(group: Any) -> list[tuple[str, NDArray[np.float32]]]:
    """Every dataset below `group`, by its path from there."""
    import h5py

    names: list[str] = []
    group.visit(names.append)
    return [(name, np.asarray(group[name], np.float32)) for name in names if isinstance(group[name], h5py.Dataset)]
