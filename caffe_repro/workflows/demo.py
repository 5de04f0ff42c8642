"""The whole path in a minute: images, LMDB, generated prototxt, the solver and evaluation."""

import logging
import shutil
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from caffe_repro.data.conversion import Conversion, make_lmdb
from caffe_repro.data.opening import open_image_files, open_records
from caffe_repro.errors import CaffeReproError
from caffe_repro.evaluate.error_rates import ErrorRate, error_rate
from caffe_repro.evaluate.model import load_model
from caffe_repro.evaluate.protocol import describe, evaluate, plan_passes
from caffe_repro.files import os_errors
from caffe_repro.reports.document import Block, Heading, Paragraph
from caffe_repro.reports.evaluation import error_table
from caffe_repro.reports.to_html import write_html
from caffe_repro.solver.job import TrainOptions, read_job
from caffe_repro.vgg.generate import write_files
from caffe_repro.vgg.variant import Variant
from caffe_repro.workflows.training import Watcher, train, world_for

log = logging.getLogger(__name__)

_SIDE = 36
_ONE_IN_N_FOR_VALIDATION = 5
_MARK = ".caffe-repro-demo"  # only a folder with this file in it is ever replaced


def run_demo(out: Path, iterations: int, device: str | None, watch: Watcher | None = None) -> tuple[ErrorRate, Path]:
    """Returns the top-1 error on the held-out digits, and the report."""
    _clear(out)
    log.info("Writing scikit-learn's handwritten digits to %s, as images and as LMDBs", out)
    _write_digits(out / "images")
    for split in ("train", "val"):
        make_lmdb(open_image_files(out / "images" / split), out / f"{split}_lmdb", Conversion())
    variant = Variant(
        "A",
        classes=10,
        crop=32,
        width=0.25,
        scale=(_SIDE, _SIDE),
        init="glorot",  # a net this narrow does not learn from the paper's Gaussian
        batch_size=32,
        train_data="train_lmdb",
        val_data="val_lmdb",
        mirror=False,  # a mirrored digit is no digit
    )
    net, deploy, _ = write_files([variant], out, force=True)

    chosen = TrainOptions(max_iter=iterations, seed=0, out=out, device=device, force=True)
    job = read_job(net, replace(chosen, train_data=out / "train_lmdb", val_data=out / "val_lmdb"))
    with world_for(job) as world:
        result = train(job, world, watch)
        records = open_records(out / "val_lmdb")
        passes = plan_passes([load_model(deploy, result.weights, world.device)], records, "center")
        scored = evaluate(records, passes, world)

    error = error_rate(scored.posteriors[0], scored.labels, 1)
    assert result.document is not None
    assert result.report is not None
    closing: list[Block] = [
        Heading("The saved model on the held-out digits"),
        Paragraph(f"Method: {describe(passes)}. The data is the UCI handwritten digits set, by Alpaydin and Kaynak."),
        error_table({1: error}),
    ]
    document = replace(result.document, blocks=[*result.document.blocks, *closing])
    write_html(document, result.report)
    return error, result.report


def _clear(out: Path) -> None:
    """Removes what an earlier demo wrote, and nothing else."""
    with os_errors("write", out):
        if out.exists() and any(out.iterdir()) and not (out / _MARK).exists():
            raise CaffeReproError("this folder holds other files", out, hint="give --out DIR")
        for folder in ("images/train", "images/val", "train_lmdb", "val_lmdb"):
            shutil.rmtree(out / folder, ignore_errors=True)
        out.mkdir(parents=True, exist_ok=True)
        (out / _MARK).touch()


def _write_digits(root: Path) -> None:
    from sklearn.datasets import load_digits

    digits = load_digits()
    for number, (ink, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        folder = root / ("train" if number % _ONE_IN_N_FOR_VALIDATION else "val") / str(label)
        pixels = cv2.resize((ink * 255 / 16).astype(np.uint8), (_SIDE, _SIDE), interpolation=cv2.INTER_CUBIC)
        with os_errors("write", folder):
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{number:04}.png").write_bytes(cv2.imencode(".png", pixels)[1].tobytes())
