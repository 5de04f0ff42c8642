"""A folder with one subfolder of images per class."""

import logging
import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from caffe_repro.data.image_files import Entry, ImageFiles, is_image_name
from caffe_repro.errors import CaffeReproError, some_of
from caffe_repro.files import os_errors

log = logging.getLogger(__name__)

_SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "test"}
_SYSTEM_FILES = {"__MACOSX", "Thumbs.db", "desktop.ini"}


def read_tree(root: Path) -> ImageFiles:
    """In sorted class, then file, order."""
    with os_errors("list", root):
        top = _visible(root)
        folders = [entry for entry in top if entry.is_dir()]
        files = [(name, label) for label, folder in enumerate(folders) for name in _walk(folder, "")]
    names = [folder.name for folder in folders]
    if names and _SPLIT_NAMES.issuperset(name.lower() for name in names):
        raise CaffeReproError(
            f"its folders ({some_of(names)}) are splits, not classes",
            root,
            hint=f"name one, such as {root / names[0]}",
        )
    entries = [Entry(name, label) for name, label in files if is_image_name(name)]
    if not entries:
        raise CaffeReproError(
            "no images in class folders were found",
            root,
            hint="lay them out as FOLDER/<class>/<image>, or give a list file of `image label` lines",
        )
    passed_over = [name for name, _ in files if not is_image_name(name)]
    passed_over += [entry.name for entry in top if is_image_name(entry.name) and not entry.is_dir()]
    if passed_over:
        log.warning("%s: left out, as not images in a class folder: %s", root, some_of(passed_over))
    # macOS and other systems spell accented names differently.
    return ImageFiles(root, root, entries, tuple(_printable(unicodedata.normalize("NFC", name)) for name in names))


def _printable(name: str) -> str:
    return os.fsencode(name).decode(errors="backslashreplace")


def _visible(folder: Path | str) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as found:
        shown = [entry for entry in found if not entry.name.startswith(".") and entry.name not in _SYSTEM_FILES]
    return sorted(shown, key=lambda entry: entry.name)


def _walk(entry: os.DirEntry[str], prefix: str) -> Iterator[str]:
    if entry.is_dir():
        for inner in _visible(entry.path):
            yield from _walk(inner, f"{prefix}{entry.name}/")
    else:
        yield prefix + entry.name
