"""Caffe's list of `image label` lines, as people really save it."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

from caffe_repro.data.image_files import Entry, ImageFiles, is_image_name
from caffe_repro.errors import CaffeReproError, Location
from caffe_repro.files import read_text

log = logging.getLogger(__name__)

_SEPARATORS = " \t,;\xa0"
_INTEGER = re.compile(r"([-+]?[0-9]{1,10})(\.0*)?")
_LABEL_RANGE = range(-(2**31), 2**31)


def read_list(path: Path, roots: Sequence[Path] = (), prefix: str = "") -> ImageFiles:
    """Names start from the first of `roots` that has the files; by default the working folder, or the list's own."""
    entries = parse_list(read_text(path), path)
    if prefix:
        entries = [entry._replace(name=prefix + entry.name) for entry in entries]
    roots = roots or (Path(), path.parent)
    found = (root for root in roots if any((root / entry.name).is_file() for entry in entries[:10]))
    return ImageFiles(path, next(found, roots[-1]), entries)


def parse_list(text: str, path: Path) -> list[Entry]:
    """A backslash is Windows' separator."""
    entries: list[Entry] = []
    headers: list[str] = []
    for number, line in enumerate(text.split("\n"), start=1):
        name, label = _split(line)
        if not (name or label):
            continue
        integer = _INTEGER.fullmatch(label)
        if name and integer and int(integer[1]) in _LABEL_RANGE:
            entries.append(Entry(name.replace("\\", "/"), int(integer[1]), number))
            continue
        where = Location(path, number, excerpt=line.strip())
        if is_image_name(label) or (entries and not name):
            raise CaffeReproError("the label is missing", where, hint="each line is: image label")
        if entries or headers or "." in name or "/" in name:
            raise CaffeReproError(
                f'label "{label}" is not an integer',
                where,
                hint="number the classes from 0, or put the images in one folder per class",
            )
        headers.append(line.strip())
    if not entries:
        raise CaffeReproError("the list names no labelled images", path, hint="each line is: image label")
    if headers:
        log.info('%s: skipped the header line "%s"', path, headers[0])
    return entries


def _split(line: str) -> tuple[str, str]:
    """At the last separator, since names may hold spaces and commas."""
    line = line.strip(_SEPARATORS)
    cut = max(line.rfind(separator) for separator in _SEPARATORS)
    return _unquoted(line[: cut + 1].rstrip(_SEPARATORS)), _unquoted(line[cut + 1 :])


def _unquoted(field: str) -> str:
    return field[1:-1].replace('""', '"') if len(field) > 1 and field[0] == field[-1] == '"' else field
