import logging
import shlex
from pathlib import Path
from typing import Annotated, Literal

import typer

from caffe_repro.cli import options

log = logging.getLogger(__name__)


def export(
    net: Annotated[Path, typer.Argument(help="A net prototxt. Its TEST phase is exported, up to any losses.")],
    weights: Annotated[Path, typer.Argument(help="A caffemodel, or HDF5 weights.")],
    to: Annotated[Literal["onnx", "torch"], typer.Option(help="An ONNX file, or a folder of PyTorch source.")],
    out: Annotated[Path, typer.Option(metavar="PATH", help="The file or folder to write.")],
    output: Annotated[
        list[str] | None, typer.Option(metavar="BLOB", help="End at this blob, not the net's outputs; may be repeated.")
    ] = None,
    input_shapes: options.InputShapes = None,
    stages: options.Stages = None,
    level: options.Level = 0,
    force: Annotated[bool, typer.Option("--force", help="Replace an earlier export's files.")] = False,
) -> None:
    """Export a net to ONNX or to standalone PyTorch, and check the result against the reference net.

    Example: caffe-repro export vgg_d_deploy.prototxt vgg_d.caffemodel --to onnx --out vgg_d.onnx
    """
    shapes = options.named_shapes(input_shapes)

    from caffe_repro.export.job import export_net

    export_net(
        net, weights, to, out, outputs=output or (), input_shapes=shapes, stages=stages or (), level=level, force=force
    )
    same_net = [str(net), str(weights), *(f"--input-shape={text}" for text in input_shapes or ())]
    same_net += [*(f"--stage={stage}" for stage in stages or ()), *([f"--level={level}"] if level else [])]
    log.info("To check the reference net against real Caffe: caffe-repro verify layers %s", shlex.join(same_net))
