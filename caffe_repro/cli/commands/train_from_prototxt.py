import logging
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from caffe_repro.cli import console, options

if TYPE_CHECKING:
    from caffe_repro.solver.job import TrainOptions

log = logging.getLogger(__name__)

_NEWEST = "newest"


class Command(TyperCommand):
    """Lets --resume stand without a value."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        for index, (argument, following) in enumerate(zip(args, [*args[1:], "-"], strict=False)):
            if argument == "--resume" and (following.startswith("-") or following.endswith(".prototxt")):
                args[index] = f"--resume={_NEWEST}"
        return super().parse_args(ctx, args)


def train_from_prototxt(
    file: Annotated[Path, typer.Argument(help="A solver, or a net with <stem>_solver.prototxt beside it.")],
    solver: Annotated[Path | None, typer.Option(metavar="FILE", help="The solver for a net.")] = None,
    train_data: Annotated[Path | None, typer.Option(help="An LMDB, a class-per-folder tree or a list file.")] = None,
    val_data: Annotated[Path | None, typer.Option(help="Likewise, for the test net.")] = None,
    weights: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Copy layers by name; may be repeated.")
    ] = None,
    fresh: Annotated[
        list[str] | None, typer.Option(metavar="LAYER", help="Do not copy this layer, such as fc8 for new classes.")
    ] = None,
    init_from_a: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Copy the paper's seven layers from a trained net A.")
    ] = None,
    resume: Annotated[
        str | None, typer.Option(metavar="[STATE]", help="Go on from a solverstate; by default the newest whole one.")
    ] = None,
    keep: Annotated[int | None, typer.Option(min=1, metavar="N", help="Keep only the newest N snapshots.")] = None,
    max_iter: Annotated[int | None, typer.Option(min=0, max=2**31 - 1, help="The last iteration.")] = None,
    batch_size: Annotated[int | None, typer.Option(min=1, max=2**31 - 1, help="The train net's batch size.")] = None,
    lr: Annotated[float | None, typer.Option(min=0, help="The initial learning rate.")] = None,
    seed: Annotated[int | None, typer.Option(min=0, max=2**63 - 1, help="By default random, and logged.")] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="For snapshots and the report, in place of snapshot_prefix.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace another run's snapshots.")] = False,
    device: options.Device = None,
    gpus: options.Gpus = None,
    precision: options.Precision = None,
    memory_limit: Annotated[
        float | None, typer.Option(min=1e-6, metavar="GB", help="Split batches to stay within this much memory.")
    ] = None,
    workers: options.Workers = None,
    allow_upscaling: options.AllowUpscaling = False,
    allow_python: options.AllowPython = False,
    tensorboard: Annotated[bool, typer.Option("--tensorboard", help="Also write TensorBoard events.")] = False,
) -> None:
    """Train a net. Options override the files. Ctrl-C saves a snapshot and stops.

    Example: train-from-prototxt vgg_e.prototxt --train-data photos/train --val-data photos/val --out run
    """
    from caffe_repro.fast.launch import launch
    from caffe_repro.solver.job import TrainOptions

    chosen = TrainOptions(
        solver=solver,
        train_data=train_data,
        val_data=val_data,
        weights=weights or (),
        init_from_a=init_from_a,
        fresh=fresh or (),
        resume=Path(resume) if resume and resume != _NEWEST else resume is not None,
        keep=keep,
        max_iter=max_iter,
        batch_size=batch_size,
        lr=lr,
        seed=seed,
        out=out,
        device=device or ("cuda" if gpus else None),
        precision=precision,
        force=force,
        allow_upscaling=allow_upscaling,
        workers=workers,
        memory_limit=round(memory_limit * 1e9) if memory_limit else None,
    )
    launch(gpus, device, partial(_train, file, chosen, tensorboard, allow_python))


def _train(file: Path, chosen: "TrainOptions", tensorboard: bool, allow_python: bool) -> None:
    from caffe_repro.cli.training_display import watch
    from caffe_repro.layers.python_layer import python_layers_allowed
    from caffe_repro.solver.job import read_job
    from caffe_repro.workflows.training import train, world_for

    console.log_to_stderr()  # again, in a process that --gpus started
    job = read_job(file, chosen)
    with world_for(job) as world, python_layers_allowed(allow_python):
        result = train(job, world, watch, tensorboard)
    if result.outcome == "stopped":
        log.info("Stopped at iteration %d. To go on, run the same command with --resume", result.iteration)
    log.info("Report: %s", result.report)
