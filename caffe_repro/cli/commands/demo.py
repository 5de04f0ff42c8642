from pathlib import Path
from typing import Annotated

import typer

from caffe_repro.cli import options


def demo(
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write. An earlier demo there is replaced.")] = Path(
        "demo"
    ),
    max_iter: Annotated[int, typer.Option(min=1, help="How long to train.")] = 450,
    device: options.Device = None,
) -> None:
    """Train and test a slim VGG on handwritten digits, in about a minute. It needs no network.

    Example: caffe-repro demo
    """
    from caffe_repro.cli.training_display import watch
    from caffe_repro.workflows.demo import run_demo

    error, report = run_demo(out, max_iter, device, watch)
    print(f"Accuracy on {error.images} held-out digits: {1 - error.rate:.1%}")
    print(f"Report: {report}")
