"""The console scripts, and the only place where an error is printed."""

import atexit
import gc
import io
import os
import pkgutil
import re
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

import typer

import caffe_repro
from caffe_repro import limits
from caffe_repro.cli import commands, console
from caffe_repro.errors import CaffeReproError

_OBJECTS_BETWEEN_COLLECTIONS = 50_000


def _app(*names: str) -> typer.Typer:
    # Plain help, because rich's takes longer to import than gen-prototxt takes to run.
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    for name in names:
        module = import_module(f"{commands.__name__}.{name}")
        command = getattr(module, name)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(cls=getattr(module, "Command", None))(command)
    return app


def _print_version(asked: bool) -> None:
    if asked:
        print(f"caffe-repro {caffe_repro.__version__}")
        raise typer.Exit


def main_app() -> typer.Typer:
    app = _app(*(module.name for module in pkgutil.iter_modules(commands.__path__)))

    @app.callback()
    def _group(
        version: bool = typer.Option(False, "--version", callback=_print_version, help="Print the version."),
    ) -> None:
        """The VGG paper and Caffe's models on PyTorch.

        Example: caffe-repro demo
        """

    return app


def run(app: typer.Typer, arguments: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names need not suit the terminal's encoding
    console.log_to_stderr()
    # OpenCV reads this as it loads, and then refuses a larger image by its header.
    os.environ.setdefault("OPENCV_IO_MAX_IMAGE_PIXELS", str(limits.IMAGE_PIXELS))
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages for torch's large tensors
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that partial output is removed
    try:
        app(arguments)
    except CaffeReproError as error:
        sys.exit(_failure(error))
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not re.search("allocate memory|out of memory", str(error)):
            raise
        hint = "use a smaller batch or input; when training, --memory-limit splits batches"
        sys.exit(_failure(CaffeReproError(f"out of memory. {error}".partition("\n")[0], hint=hint)))


def _failure(error: CaffeReproError) -> int:
    print(f"error: {error}", file=sys.stderr)
    return 1


def _as_a_process(app: typer.Typer) -> None:
    # Libraries make many lasting objects as they load. Searching them for garbage, and again at exit, is wasted.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
    run(app)


def main() -> None:
    _as_a_process(main_app())


def gen_prototxt_main() -> None:
    _as_a_process(_app("gen_prototxt"))


def train_from_prototxt_main() -> None:
    _as_a_process(_app("train_from_prototxt"))
