from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer

from caffe_repro.cli import caffe_tool, options

Command = caffe_tool.GflagsCommand

Effect = Annotated[Literal["stop", "snapshot", "none"], typer.Option(help="What the signal does.")]


def train(
    ctx: typer.Context,
    solver: Annotated[Path, typer.Option(metavar="FILE", help="The solver's prototxt.")],
    snapshot: Annotated[Path | None, typer.Option(metavar="STATE", help="A solverstate to go on from.")] = None,
    weights: Annotated[str | None, typer.Option(metavar="A,B", help="Caffemodels to copy layers from.")] = None,
    gpu: caffe_tool.Gpu = None,
    level: Annotated[int | None, typer.Option(help="The train net's level.")] = None,
    stage: caffe_tool.Stage = None,
    sigint_effect: Effect = "stop",
    sighup_effect: Effect = "snapshot",
    log_dir: caffe_tool.LogDir = None,
    force: Annotated[bool, typer.Option("--force", help="Replace another run's snapshots.")] = False,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the newest whole snapshot, if any.")] = False,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Write here, not to snapshot_prefix.")] = None,
    keep: Annotated[int | None, typer.Option(min=1, metavar="N", help="Keep only the newest N snapshots.")] = None,
    precision: options.Precision = None,
    allow_python: options.AllowPython = False,
) -> None:
    """Train as `caffe train` does, with its flags (one dash or two) and its log.

    Example: caffe-repro train -solver solver.prototxt -weights vgg_d.caffemodel -gpu 0,1
    """
    from caffe_repro.fast.launch import launch
    from caffe_repro.solver.job import TrainOptions
    from caffe_repro.workflows.caffe_train import CaffeRun

    if snapshot and (weights or resume):
        raise typer.BadParameter(f"give -snapshot or {'-weights' if weights else '-resume'}, not both")
    ids = caffe_tool.gpu_ids(gpu)
    if len(ids) > 1:
        caffe_tool.show_only(ids)
    chosen = TrainOptions(
        weights=[Path(name) for name in caffe_tool.comma_list(weights)],
        resume=snapshot or resume,
        keep=keep,
        out=out,
        device="cuda" if len(ids) > 1 else f"cuda:{ids[0]}" if ids else None,
        precision=precision,
        force=force,
    )
    effects = {"SIGINT": sigint_effect, "SIGHUP": sighup_effect}
    run = CaffeRun(solver, chosen, level, caffe_tool.comma_list(stage), effects, allow_python, caffe_tool.ignored(ctx))
    launch(len(ids) if len(ids) > 1 else None, chosen.device, partial(_train, run.train, log_dir))


def _train(work: Callable[[], None], log_dir: Path | None) -> None:
    caffe_tool.log_as_caffe(log_dir)  # here, because each process of a run must do it
    work()
