"""Writes a variant's three files."""

from collections.abc import Iterable
from pathlib import Path

from caffe_repro.errors import CaffeReproError, some_of
from caffe_repro.files import read_text, write_text
from caffe_repro.vgg.nets import deploy_net_text, train_net_text
from caffe_repro.vgg.solvers import solver_text
from caffe_repro.vgg.variant import Variant


def generated_files(variant: Variant) -> dict[str, str]:
    return {
        f"{variant.stem}.prototxt": train_net_text(variant),
        f"{variant.stem}_deploy.prototxt": deploy_net_text(variant),
        f"{variant.stem}_solver.prototxt": solver_text(variant),
    }


def write_files(variants: Iterable[Variant], folder: Path, force: bool = False) -> list[Path]:
    """Writes nothing if any file would lose other content."""
    texts = {folder / name: text for variant in variants for name, text in generated_files(variant).items()}
    if not force and (changed := [path for path, text in texts.items() if path.exists() and read_text(path) != text]):
        raise CaffeReproError(
            f"would replace files that have other content: {some_of(changed)}",
            hint="give --force to replace them, or --out DIR to write elsewhere",
        )
    for path, text in texts.items():
        write_text(path, text)
    return list(texts)
