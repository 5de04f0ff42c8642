"""What train, test and time share: the flags of Caffe's tool, in gflags' spellings, and its kind of log."""

import logging
import os
import re
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from caffe_repro.cli import console
from caffe_repro.errors import CaffeReproError, counted

Model = Annotated[Path, typer.Option(metavar="FILE", help="The net's prototxt.")]
Gpu = Annotated[str | None, typer.Option(metavar="IDS", help="0, or 0,1, or all. Only train uses more than one.")]
Stage = Annotated[str | None, typer.Option(metavar="A,B", help="The net's stages.")]
LogDir = Annotated[Path | None, typer.Option(metavar="DIR", envvar="GLOG_log_dir", help="Also keep the log here.")]

# Caffe takes each of its flags with any command, and looks only at those that the command needs.
_CAFFES_FLAGS = (
    *("solver", "snapshot", "weights", "model", "iterations", "gpu"),
    *("phase", "level", "stage", "sigint-effect", "sighup-effect"),
)
_GLOGS_SWITCHES = ("logtostderr", "alsologtostderr", "colorlogtostderr")  # the log always goes to stderr
_TRUTH = dict.fromkeys(("1", "t", "true", "y", "yes"), True) | dict.fromkeys(("0", "f", "false", "n", "no"), False)


class GflagsCommand(TyperCommand):
    """One dash or two, `=` or a space, `_` or `-`. The last of a repeated flag wins, and an empty one is unset."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = {name[2:]: option for option in self.get_params(ctx) for name in option.opts if name[:2] == "--"}
        switches = {*_GLOGS_SWITCHES, *(name for name, option in options.items() if getattr(option, "is_flag", False))}
        given: dict[str, str | bool] = {}
        others, remaining = [], iter(args)
        for argument in remaining:
            flag = re.fullmatch(r"--?([\w-]+)(?:=(.*))?", argument, re.DOTALL)
            name, value = (flag[1].replace("_", "-"), flag[2]) if flag else ("", None)
            if name in switches:
                if value is not None and value.lower() not in _TRUTH:
                    raise typer.BadParameter(f'"{value}" is neither true nor false', ctx, param_hint=f"-{name}")
                given[name] = value is None or _TRUTH[value.lower()]
            elif name.removeprefix("no") in switches:
                given[name.removeprefix("no")] = False
            elif name in options or name in _CAFFES_FLAGS:
                if value is None and (value := next(remaining, None)) is None:
                    raise typer.BadParameter("it needs a value", ctx, param_hint=f"-{name}")
                given[name] = value
            else:
                others.append(f"--{name}" if len(name) > 1 else argument)  # for the parser to refuse, or -h
        ctx.meta["ignored_flags"] = [name for name in _CAFFES_FLAGS if given.get(name) and name not in options]
        known = [(name, value) for name, value in given.items() if name in options and value]
        return super().parse_args(ctx, [*(f"--{n}" if v is True else f"--{n}={v}" for n, v in known), *others])


def log_as_caffe(folder: Path | None) -> None:
    from caffe_repro.fast.world import launched_rank
    from caffe_repro.solver.glog import GlogHandler

    console.log_to_stderr()
    logging.getLogger("caffe_repro").handlers = [GlogHandler(None if launched_rank() else folder)]


def ignored(ctx: typer.Context) -> list[str]:
    """Notes for the log."""
    return [f"-{name} has no effect on {ctx.info_name}, as in Caffe" for name in ctx.meta["ignored_flags"]]


def comma_list(text: str | None) -> list[str]:
    return [part.strip() for part in (text or "").split(",") if part.strip()]


def gpu_ids(text: str | None) -> list[int]:
    import torch

    if text is None:
        return []
    parts, count = comma_list(text), torch.cuda.device_count()
    if text != "all" and not (parts and all(map(str.isdecimal, parts)) and len(set(map(int, parts))) == len(parts)):
        raise typer.BadParameter(f'"{text}" is not "all" or a list of different numbers', param_hint="-gpu")
    ids = list(range(count)) if text == "all" else list(map(int, parts))
    if max(ids, default=0) >= count:
        raise CaffeReproError(
            f"-gpu {text}: torch sees {counted(count, 'GPU')}", hint="without -gpu it runs on the CPU"
        )
    return ids


def first_device(text: str | None) -> str:
    return next((f"cuda:{number}" for number in gpu_ids(text)), "cpu")


def show_only(ids: list[int]) -> None:
    """Process r of a run takes the r-th GPU that it can see."""
    visible = comma_list(os.environ.get("CUDA_VISIBLE_DEVICES"))
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(visible[number] if visible else str(number) for number in ids)
