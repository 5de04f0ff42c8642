"""Opens whatever holds labelled images, going by what is there rather than by what it is called."""

from pathlib import Path

from caffe_repro.data.database import DATA_FILE, Database
from caffe_repro.data.folder_tree import read_tree
from caffe_repro.data.ilsvrc import ARCHIVE_SUFFIXES, read_archive
from caffe_repro.data.image_files import ImageFiles
from caffe_repro.data.list_file import read_list
from caffe_repro.data.records import Records
from caffe_repro.errors import CaffeReproError, StrPath
from caffe_repro.files import os_errors


def how_to_make(database: StrPath) -> str:
    return f"make it from a folder with one subfolder per class: caffe-repro make-lmdb IMAGES {database}"


def is_database(path: Path) -> bool:
    with os_errors("read", path):
        return (path / DATA_FILE).is_file()


def open_records(path: StrPath, root: Path | None = None, shuffled: bool = False) -> Records:
    """An LMDB, a class-per-folder tree, a list file or an ILSVRC archive."""
    path = Path(path)
    if path.name == DATA_FILE:
        path = path.parent
    if is_database(path):
        return Database(path, shuffled)
    if not path.exists():
        raise CaffeReproError("not found", path, hint=None if path.suffix else how_to_make(path))
    files = open_image_files(path, root)
    files.check_present()
    return files


def open_image_files(path: Path, root: Path | None = None, devkit: Path | None = None) -> ImageFiles:
    if is_database(path):
        raise CaffeReproError("this is already an LMDB", path)
    if (path / "CURRENT").is_file():
        raise CaffeReproError(
            "this is a LevelDB database, which is not supported",
            path,
            hint="make an LMDB from the same images with caffe-repro make-lmdb, or copy the keys and values "
            "across unchanged with the plyvel and lmdb packages",
        )
    if path.is_dir():
        return read_tree(path)
    if path.suffix in ARCHIVE_SUFFIXES:
        return read_archive(path, devkit)
    return read_list(path, [root] if root else ())
