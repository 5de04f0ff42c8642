"""The ILSVRC-2012 archives as downloaded. Nothing is unpacked: images are read in place."""

import io
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from caffe_repro.data.image_files import Entry, ImageFiles, is_image_name
from caffe_repro.errors import CaffeReproError
from caffe_repro.files import os_errors

ARCHIVE_SUFFIXES = (".tar", ".tgz", ".gz")
DEVKIT_NAME = "ILSVRC2012_devkit_t12.tar.gz"

_GROUND_TRUTH, _META = "ILSVRC2012_validation_ground_truth.txt", "meta.mat"
_END_OF_ARCHIVE = bytes(2 * tarfile.BLOCKSIZE)


def read_archive(path: Path, devkit: Path | None = None) -> ImageFiles:
    """The training archive holds one tar per class. The validation archive holds bare images."""
    with _opened(path, "r:") as archive:
        members = sorted((member for member in archive if member.isfile()), key=lambda member: member.name)
        _check_complete(archive, path)
        class_tars = [member for member in members if member.name.endswith(".tar")]
        if class_tars:
            return _training_set(path, archive, class_tars)
    return _validation_set(path, [member for member in members if is_image_name(member.name)], devkit)


@contextmanager
def _opened(path: Path, mode: str) -> Iterator[tarfile.TarFile]:
    try:
        with os_errors("read", path), tarfile.TarFile.open(path, mode) as archive:  # type: ignore[call-overload]
            yield archive
    except (tarfile.TarError, EOFError) as error:
        raise CaffeReproError(
            f"cannot read it as an ILSVRC archive: {error}",
            path,
            hint="if it is cut short, download it again; unpack any other archive and name its folder",
        ) from error


def _check_complete(archive: tarfile.TarFile, path: Path) -> None:
    """tarfile takes a cut at a member's boundary for the end."""
    with path.open("rb") as file:
        file.seek(archive.offset)
        if file.read(len(_END_OF_ARCHIVE)) != _END_OF_ARCHIVE:
            raise tarfile.ReadError("unexpected end of data")


def _training_set(path: Path, archive: tarfile.TarFile, class_tars: list[tarfile.TarInfo]) -> ImageFiles:
    synsets = tuple(PurePosixPath(member.name).stem for member in class_tars)
    entries = []
    for label, outer in enumerate(class_tars):
        with tarfile.open(fileobj=archive.extractfile(outer), mode="r:") as inner:
            entries += sorted(
                Entry(
                    f"{synsets[label]}/{PurePosixPath(image.name).name}",
                    label,
                    extent=(outer.offset_data + image.offset_data, image.size),
                )
                for image in inner
                if image.isfile() and is_image_name(image.name)
            )
    return ImageFiles(path, path, entries, synsets)


def _validation_set(path: Path, members: list[tarfile.TarInfo], devkit: Path | None) -> ImageFiles:
    names = [PurePosixPath(member.name) for member in members]
    if not names or not all(name.stem.rpartition("val_")[2].isdecimal() and "val_" in name.stem for name in names):
        raise CaffeReproError(
            "this is neither ILSVRC's training archive nor its validation archive",
            path,
            hint="unpack it and name its folder",
        )
    devkit = devkit or path.with_name(DEVKIT_NAME)
    if not devkit.exists():
        raise CaffeReproError(
            f"its labels are in the devkit, and {devkit} was not found",
            path,
            hint=f"put {DEVKIT_NAME} beside it, or give make-lmdb --devkit PATH",
        )
    labels, synsets = _read_devkit(devkit)
    entries = []
    for member, name in zip(members, names, strict=True):
        number = int(name.stem.rpartition("_")[2])
        if not 1 <= number <= len(labels):
            raise CaffeReproError(f"it has {len(labels):,} labels, and none for {name.name}", devkit)
        entries.append(Entry(name.name, labels[number - 1], extent=(member.offset_data, member.size)))
    return ImageFiles(path, path, entries, synsets)


def _read_devkit(devkit: Path) -> tuple[list[int], tuple[str, ...]]:
    """The devkit numbers classes in an order of its own; Caffe numbers them by sorted synset."""
    from scipy.io import loadmat

    files = _devkit_files(devkit)
    if missing := {_GROUND_TRUTH, _META} - files.keys():
        raise CaffeReproError(f"this is not the ILSVRC-2012 devkit: it has no {min(missing)}", devkit)
    try:
        rows = loadmat(io.BytesIO(files[_META]), squeeze_me=True)["synsets"]
        # The table also lists WordNet's inner nodes, which are not classes.
        synset_of = {int(row["ILSVRC2012_ID"]): str(row["WNID"]) for row in rows if row["num_children"] == 0}
        label_of = {synset: label for label, synset in enumerate(sorted(synset_of.values()))}
        return [label_of[synset_of[int(word)]] for word in files[_GROUND_TRUTH].split()], tuple(label_of)
    except (KeyError, ValueError, TypeError) as error:
        raise CaffeReproError(f"its {_META} or its ground truth is damaged: {error!r}", devkit) from error


def _devkit_files(devkit: Path) -> dict[str, bytes]:
    if devkit.is_dir():
        with os_errors("read", devkit):
            return {name: found.read_bytes() for name in (_GROUND_TRUTH, _META) for found in devkit.rglob(name)}
    with _opened(devkit, "r:*") as archive:
        return {
            name: file.read()
            for member in archive
            if (name := PurePosixPath(member.name).name) in (_GROUND_TRUTH, _META)
            and (file := archive.extractfile(member))
        }
