"""Image files to an LMDB that Caffe reads."""

import logging
import math
import os
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from caffe_repro.data import database, datum, images
from caffe_repro.data.image_files import Entry, ImageFiles
from caffe_repro.data.parallel import is_thumbnail, ordered_map, ordered_map_in_processes
from caffe_repro.errors import CaffeReproError, some_of
from caffe_repro.files import atomic_output, os_errors
from caffe_repro.progress import Tracker, untracked

log = logging.getLogger(__name__)

_LONGEST_KEY = 511  # LMDB's limit; the number in front keeps a shortened key unique
_FEWEST_FOR_PROCESSES = 10_000  # images, to repay starting them


@dataclass(frozen=True)
class Conversion:
    """With no resizing, `gray` or `raw`, a record holds its file's own bytes."""

    short_side: int | None = None
    size: tuple[int, int] | None = None  # height and width
    raw: bool = False
    gray: bool = False
    shuffle: bool = True
    seed: int = 0
    same_size: bool = False  # refuse images that differ in size
    skip_bad: bool = False
    workers: int | None = None

    @property
    def changes_pixels(self) -> bool:
        return bool(self.short_side or self.size or self.gray)


class _Converted(NamedTuple):
    record: bytes
    size: tuple[int, ...]  # coarse, if the image was only checked
    was_16_bit: bool


def make_lmdb(files: ImageFiles, out: Path, how: Conversion, track: Tracker = untracked) -> int:
    """Returns the number of records. `out` appears whole or not at all."""
    with os_errors("write", out):
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise CaffeReproError("already exists", out, hint="choose another name, or delete it first")
    order = list(range(len(files)))
    if how.shuffle:
        random.Random(how.seed).shuffle(order)
    elif files.is_sorted_by_class():
        log.warning("the records will be sorted by class, which trains badly in Caffe; shuffle a training set")

    mapper = ordered_map_in_processes if _are_many_thumbnails(files, how) else ordered_map
    results = mapper(partial(_convert, files.path, files.root, how), [files.entries[i] for i in order], how.workers)
    with atomic_output(out) as folder:
        folder.mkdir()
        count = database.write_records(folder, _keyed(files, order, track(results, len(order), "Converting"), how))
        if not count:
            raise CaffeReproError("none of its images could be read", files.path)
        database.write_note(folder, files.class_names, how.short_side or (min(how.size) if how.size else None))
    if count < len(files):
        log.warning("skipped %d of %d images", len(files) - count, len(files))
    return count


def _are_many_thumbnails(files: ImageFiles, how: Conversion) -> bool:
    if len(files) < _FEWEST_FOR_PROCESSES:
        return False
    try:
        sizes = [files.read(index)[0].size for index in files.spread(8)]
    except CaffeReproError:  # it is reported in its turn
        return False
    return is_thumbnail(max(*sizes, 3 * math.prod(how.size or [how.short_side or 0] * 2)))


def _convert(path: Path, root: Path, how: Conversion, entry: Entry) -> _Converted | CaffeReproError:
    file = ImageFiles(path, root, [entry])
    try:
        with file.blaming(0):
            return _to_record(file.file_bytes(0), entry.label, how)
    except CaffeReproError as error:
        return error


def _to_record(data: bytes, label: int, how: Conversion) -> _Converted:
    was_16_bit = images.is_16_bit_png(data)
    if not (how.changes_pixels or how.raw or how.same_size):
        coarse_size = images.check_decodable(data)
        # Caffe cannot read a 16-bit record.
        stored = images.encode_like(images.decode(data, "color"), data) if was_16_bit else data
        return _Converted(datum.encoded_record(stored, label), coarse_size, was_16_bit)
    image = images.decode(data, "gray" if how.gray else "color")
    if how.size:
        image = images.resize(image, *how.size)
    elif how.short_side:
        image = images.resize_short_side(image, how.short_side)
    if how.raw:
        record = datum.raw_record(image, label)
    else:
        record = datum.encoded_record(
            images.encode_like(image, data) if how.changes_pixels or was_16_bit else data, label
        )
    return _Converted(record, image.shape, was_16_bit)


def _keyed(
    files: ImageFiles, order: list[int], results: Iterable[_Converted | CaffeReproError], how: Conversion
) -> Iterator[tuple[bytes, bytes]]:
    """Gives records convert_imageset's keys, and reports what it notices on the way."""
    sizes: dict[tuple[int, ...], int] = {}  # the first two, each with an image that has it
    reduced = []
    for position, (index, result) in enumerate(zip(order, results, strict=True)):
        if isinstance(result, CaffeReproError):
            if not how.skip_bad:
                raise CaffeReproError(result.problem, result.where, hint="mend it, or give --skip-bad")
            log.warning("skipped %s", result)
            continue
        if len(sizes) < 2:
            sizes.setdefault(result.size, index)
        if how.same_size and len(sizes) > 1:
            raise CaffeReproError(_size_difference(files, sizes.values()), files.path)
        if result.was_16_bit:
            reduced.append(files.name(index))
        yield (b"%08d_" % position + os.fsencode(files.name(index)))[:_LONGEST_KEY], result.record
    if reduced:
        log.warning("reduced from 16 to 8 bits per channel: %s", some_of(reduced))
    if len(sizes) > 1 and not how.short_side:
        log.info("%s; a net must crop them, or --resize HxW evens them out", _size_difference(files, sizes.values()))


def _size_difference(files: ImageFiles, indices: Iterable[int]) -> str:
    examples = (f"{files.name(index)} is {images.describe_size(files.read(index)[0])}" for index in indices)
    return f"the images differ in size ({', '.join(examples)})"
