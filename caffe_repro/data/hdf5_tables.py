"""The files of an HDF5Data layer. Knowing their shapes takes no torch and reads no rows."""

from dataclasses import dataclass
from pathlib import Path

from caffe_repro.errors import CaffeReproError, some_of
from caffe_repro.files import read_text
from caffe_repro.proto import hdf5
from caffe_repro.proto.positions import Origin, Span
from caffe_repro.proto.schema import Shape, format_shape


@dataclass(frozen=True)
class Tables:
    files: tuple[Path, ...]
    lengths: tuple[int, ...]  # each file's rows
    names: tuple[str, ...]  # of the datasets, which every file has
    row_shapes: tuple[Shape, ...]  # by dataset


def read_tables(list_path: Path, names: tuple[str, ...]) -> Tables:
    lines = read_text(list_path).split("\n")
    files = [
        Origin(list_path, lines, Span(number)).find(written, "HDF5 file")
        for number, line in enumerate(lines, start=1)
        for written in line.split()
    ]
    if not files:
        raise CaffeReproError("the list names no files", list_path, hint="write one HDF5 file's path on each line")
    lengths, row_shapes = zip(*(_describe(path, names) for path in files), strict=True)
    for path, shapes in zip(files, row_shapes, strict=True):
        if shapes != row_shapes[0]:
            here, there = (some_of(map(format_shape, side)) for side in (shapes, row_shapes[0]))
            raise CaffeReproError(f"its rows are {here}, but those of {files[0]} are {there}", path)
    if not any(lengths):
        raise CaffeReproError("its files hold no rows", list_path)
    return Tables(tuple(files), lengths, names, row_shapes[0])


def _describe(path: Path, names: tuple[str, ...]) -> tuple[int, tuple[Shape, ...]]:
    with hdf5.reading(path, "data file") as file:
        for name in names:
            if not getattr(file.get(name), "shape", None):
                raise CaffeReproError(f'it has no dataset "{name}" with rows', path, hint=f"it has {some_of(file)}")
            if file[name].dtype.kind not in "fiu":
                raise CaffeReproError(f'dataset "{name}" holds {file[name].dtype}, not numbers', path)
        lengths = {name: len(file[name]) for name in names}
        if len(set(lengths.values())) > 1:
            raise CaffeReproError(
                f"its datasets differ in length: {some_of(f'{k} {v}' for k, v in lengths.items())}", path
            )
        return lengths[names[0]], tuple(file[name].shape[1:] for name in names)
