"""Records that are image files, loose or inside an uncompressed archive."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from caffe_repro.data import images
from caffe_repro.data.images import Color, Image
from caffe_repro.data.records import Records
from caffe_repro.errors import CaffeReproError, Location
from caffe_repro.files import os_error

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".jp2"),
    *(".pbm", ".pgm", ".ppm", ".pnm"),
)


class Entry(NamedTuple):
    name: str
    label: int
    line: int | None = None  # in a list file
    extent: tuple[int, int] | None = None  # offset and size in an archive


def is_image_name(name: str) -> bool:
    """Hidden files, such as macOS's `._cat.jpg`, are not images."""
    return name.lower().endswith(IMAGE_SUFFIXES) and not name.rpartition("/")[2].startswith(".")


@dataclass(eq=False)
class ImageFiles(Records):
    path: Path
    root: Path
    entries: Sequence[Entry]
    class_names: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.entries)

    def name(self, index: int) -> str:
        return self.entries[index].name

    def label(self, index: int) -> int:
        return self.entries[index].label

    def where(self, index: int) -> Location:
        entry = self.entries[index]
        if self.path == Path():  # named one by one
            return Location(entry.name)
        return Location(self.path, entry.line, f'image "{entry.name}"')

    def file_bytes(self, index: int) -> bytes:
        entry = self.entries[index]
        file = self.path if entry.extent else os.path.join(self.root, entry.name)  # noqa: PTH118 - pathlib is slow per record
        try:
            with open(file, "rb", buffering=0) as opened:  # noqa: PTH123
                if not entry.extent:
                    return opened.read()
                opened.seek(entry.extent[0])
                return opened.read(entry.extent[1])
        except OSError as error:
            raise os_error(f"read {file}", self.where(index), error) from error

    def read(self, index: int, color: Color = "color") -> tuple[Image, int]:
        with self.blaming(index):
            image = images.decode(self.file_bytes(index), self._own_color if color == "stored" else color)
        return image, self.label(index)

    @cached_property
    def _own_color(self) -> Color:
        return self.prevailing_color()

    def is_gray(self, index: int) -> bool:
        with self.blaming(index):
            return images.is_gray(self.file_bytes(index))

    def check_present(self) -> None:
        """Finds a missing file now rather than hours into a run."""
        for index, entry in enumerate(self.entries):
            if entry.line and not (self.root / entry.name).is_file():
                raise CaffeReproError(f"{self.root / entry.name} not found", self.where(index))
