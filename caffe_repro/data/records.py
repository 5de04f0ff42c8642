"""What every source of labelled images offers."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from caffe_repro.data.imagenet import SYNSET
from caffe_repro.data.images import BadImageError, Color, Image, planar
from caffe_repro.errors import CaffeReproError, Location, counted, some_of

log = logging.getLogger(__name__)

_ORDER_SAMPLE = 200


class Records(ABC):
    """Labelled images in a fixed order. Safe to read from threads and from worker processes."""

    path: Path
    class_names: tuple[str, ...] = ()  # by label, where the source knows them
    shrunk_to: int | None = None  # the shorter side that make-lmdb resized the images to

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def name(self, index: int) -> str: ...

    @abstractmethod
    def label(self, index: int) -> int: ...

    @abstractmethod
    def read(self, index: int, color: Color = "color") -> tuple[Image, int]:
        """The image and its label."""

    @abstractmethod
    def where(self, index: int) -> Location: ...

    def read_planes(self, indices: range, color: Color) -> Iterator[Image]:
        """Consecutive images, channels first."""
        return (planar(self.read(index, color)[0]) for index in indices)

    def blaming(self, index: int) -> AbstractContextManager[None]:
        """Turns a BadImageError into an error that names the record."""
        return _Blame(self, index)

    def spread(self, count: int) -> range:
        """About `count` indices, evenly spaced."""
        return range(0, len(self), max(1, len(self) // count))

    def is_gray(self, index: int) -> bool:
        return self.read(index, "stored")[0].shape[2] == 1

    def prevailing_color(self) -> Color:
        """Colour, unless the set is grey throughout: photo collections hold a few grey files."""
        return "gray" if all(map(self.is_gray, self.spread(16))) else "color"

    def sampled_labels(self) -> list[int]:
        """A few labels, evenly spread."""
        return [self.label(index) for index in self.spread(_ORDER_SAMPLE)]

    def is_sorted_by_class(self) -> bool:
        labels = self.sampled_labels()
        return len(labels) >= 8 and labels[0] != labels[-1] and labels == sorted(labels)


@dataclass(slots=True)
class _Blame:
    """A class, since a generator would cost as much as reading a small record."""

    records: Records
    index: int

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, BadImageError):
            raise CaffeReproError(str(error), self.records.where(self.index)) from error


class LabelMap:
    """Turns a source's labels into a net's classes: by name where both have names, and never out of range."""

    def __init__(
        self,
        records: Records,
        classes: int | None,
        class_names: Sequence[str] = (),
        ignored: int | None = None,
    ):
        self._records, self._classes, self._ignored = records, classes, ignored
        self._by_name = _match_names(records, class_names) if records.class_names and class_names else None
        if classes is not None and self._by_name is None and len(records.class_names) > classes:
            raise CaffeReproError(
                f"the data has {len(records.class_names)} classes, but the net has {counted(classes, 'output')}",
                records.path,
                hint=f"give the last layer num_output: {len(records.class_names)} (gen-prototxt: --classes)",
            )

    def __call__(self, index: int, stored: int) -> int:
        label = self._by_name.get(stored, stored) if self._by_name else stored
        if self._classes is None or 0 <= label < self._classes or label == self._ignored:
            return label
        from_one = label == self._classes and min(self._records.sampled_labels()) >= 1
        raise CaffeReproError(
            f"label {label} is outside the net's classes, 0 to {self._classes - 1}",
            self._records.where(index),
            hint="the labels seem to start at 1; Caffe's start at 0" if from_one else None,
        )


def _match_names(records: Records, class_names: Sequence[str]) -> dict[int, int]:
    labels = {class_identity(name): label for label, name in enumerate(class_names)}
    if unknown := [name for name in records.class_names if class_identity(name) not in labels]:
        raise CaffeReproError(
            f"these classes are not among the model's: {some_of(unknown)}",
            records.path,
            hint=f"the model's classes are {some_of(class_names)}",
        )
    mapping = {stored: labels[class_identity(name)] for stored, name in enumerate(records.class_names)}
    if any(stored != label for stored, label in mapping.items()):
        log.info(
            "%s: its %d classes are matched by name to the model's %d",
            records.path,
            len(mapping),
            len(labels),
        )
    return mapping


def class_identity(class_name: str) -> str:
    """ImageNet's "n01440764 tench" is the class of the folder n01440764."""
    return synset.group() if (synset := SYNSET.match(class_name)) else class_name
