import logging
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from caffe_repro.cli import console, options
from caffe_repro.errors import CaffeReproError
from caffe_repro.vgg import paper
from caffe_repro.vgg.variant import Init

if TYPE_CHECKING:
    from caffe_repro.solver.job import TrainOptions
    from caffe_repro.workflows.study.design import Study

log = logging.getLogger(__name__)


def reproduce(
    train_data: Annotated[Path, typer.Option(help="An LMDB, a class-per-folder tree or a list file.")],
    val_data: Annotated[Path, typer.Option(help="Likewise.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The study's folder. Run again to go on with it.")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the plan, with a time estimate.")] = False,
    width: Annotated[float, typer.Option(help="Multiplies every hidden width.")] = 1.0,
    crop: Annotated[int, typer.Option(help="The nets' input side. Every scale changes in proportion.")] = paper.CROP,
    batch_size: Annotated[int, typer.Option(min=1, help="Images per update.")] = paper.BATCH,
    max_iter: Annotated[int, typer.Option(min=1, help="The most iterations of a stage.")] = paper.ITERATIONS,
    fine_tune_iter: Annotated[
        int | None, typer.Option(min=1, help="The most iterations of a fine-tuning stage. By default --max-iter.")
    ] = None,
    init: Annotated[
        Init | None, typer.Option(help="By default the paper's gaussian; glorot for narrower nets, which need it.")
    ] = None,
    nets: Annotated[str | None, typer.Option(metavar="A,D,...", help="Only the rows of these nets.")] = None,
    tables: Annotated[str | None, typer.Option(metavar="3,4,5,6,5x5", help="Only these tables.")] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1)] = 0,
    device: options.Device = None,
    gpus: options.Gpus = None,
    precision: options.Precision = None,
    workers: options.Workers = None,
    allow_upscaling: options.AllowUpscaling = False,
    json: options.Json = False,
    markdown: options.Markdown = False,
    html: options.Html = None,
) -> None:
    """Run the paper's whole study, and report every row of its Tables 3 to 6 beside the paper's figures.

    Example: caffe-repro reproduce --train-data data/train_lmdb --val-data data/val_lmdb --out study --dry-run
    """
    from caffe_repro.data.opening import open_records
    from caffe_repro.fast.launch import launch
    from caffe_repro.fast.precision import choose_device, choose_precision, wished_precision
    from caffe_repro.fast.world import launched_rank
    from caffe_repro.solver.job import TrainOptions
    from caffe_repro.workflows.study import estimate, report, run
    from caffe_repro.workflows.study.design import Design, Study

    console.check_writable(html)
    design = Design(
        str(train_data.resolve()),
        str(val_data.resolve()),
        run.count_classes(open_records(train_data), console.track),
        width,
        crop,
        batch_size,
        max_iter,
        fine_tune_iter or max_iter,
        init or ("gaussian" if width >= 1 else "glorot"),
        seed,
    )
    study = Study(design, out, _chosen(nets, Study.nets, "--nets"), _chosen(tables, Study.tables, "--tables"))
    if not study.rows:
        raise CaffeReproError("no row of these tables has only these nets")
    run.check_data(study, allow_upscaling)
    if dry_run:
        where = choose_device(device)
        scoring = choose_precision(precision or "fp32", where)
        training = scoring if precision else wished_precision("bf16", where)
        console.report(*estimate.plan_report(study, where, training, scoring, gpus or 1), json, markdown, html)
        return
    chosen = TrainOptions(device=device, precision=precision, workers=workers, allow_upscaling=allow_upscaling)
    launch(gpus, device, partial(_run, study, chosen))
    if launched_rank() == 0:
        console.report(*report.study_report(study), json, markdown, html)
        log.info("Report: %s", out / "report.html")


def _chosen(text: str | None, known: Collection[str], option: str) -> tuple[str, ...]:
    by_lower_case = {name.lower(): name for name in known}
    names = [name.strip().lower() for name in text.split(",")] if text else list(by_lower_case)
    if not by_lower_case.keys() >= set(names):
        raise typer.BadParameter(f"choose from {', '.join(known)}", param_hint=option)
    return tuple(by_lower_case[name] for name in names)


def _run(study: "Study", chosen: "TrainOptions") -> None:
    from caffe_repro.cli.training_display import watch
    from caffe_repro.fast.world import joined_world
    from caffe_repro.workflows.study.run import run_study

    console.log_to_stderr()  # again, in a process that --gpus started
    with joined_world(chosen.device) as world:
        run_study(study, chosen, world, watch, console.track)
