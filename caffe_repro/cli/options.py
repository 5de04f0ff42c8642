"""Options that several commands share."""

import re
from pathlib import Path
from typing import Annotated, Literal

import typer

Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Markdown = Annotated[bool, typer.Option("--markdown", help="Print the result as Markdown.")]
Html = Annotated[Path | None, typer.Option(metavar="FILE", help="Also write one self-contained page.")]

Phase = Annotated[Literal["TRAIN", "TEST"], typer.Option(case_sensitive=False, help="The net's phase.")]
Stages = Annotated[list[str] | None, typer.Option("--stage", help="A stage of the net; may be repeated.")]
Level = Annotated[int, typer.Option(help="The net's level.")]

Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. By default a GPU, if there is one.")]
Gpus = Annotated[int | None, typer.Option(min=1, metavar="N", help="Train in N processes, one per GPU.")]
Precision = Annotated[
    Literal["fp32", "tf32", "bf16", "fp8"] | None,
    typer.Option(help="The arithmetic. By default true fp32, unless a solver file asks for bf16 on a GPU."),
]
Workers = Annotated[int | None, typer.Option(min=1, help="Threads that decode images. By default one per core.")]
ListRoot = Annotated[Path | None, typer.Option(metavar="DIR", help="The folder that a list file's names start from.")]
AllowUpscaling = Annotated[
    bool, typer.Option("--allow-upscaling", help="Accept a scale above the size that a database was shrunk to.")
]

AllowPython = Annotated[
    bool, typer.Option("--allow-python", help="Let Python layers import and run the modules that they name.")
]
InputShapes = Annotated[
    list[str] | None,
    typer.Option("--input-shape", metavar="BLOB=NxCxHxW", help="Replace an input's shape; may be repeated."),
]
Net = Annotated[Path, typer.Argument(help="A deploy or training prototxt.")]
Weights = Annotated[Path, typer.Argument(help="Its caffemodel.")]
Method = Annotated[
    Literal["center", "dense", "multi-crop", "both"] | None,
    typer.Option(help="By default dense for VGG nets, and center for others."),
]
Scales = Annotated[str | None, typer.Option(metavar="Q,Q,...", help="Shorter sides to average over.")]
Labels = Annotated[Path | None, typer.Option(metavar="FILE", help="The model's class names, one per line.")]
Preprocess = Annotated[
    Literal["vgg", "none"] | None,
    typer.Option(help="For a net that does not state it. Both give BGR 0-255; vgg subtracts the paper's mean pixel."),
]
Mean = Annotated[str | None, typer.Option(metavar="B,G,R|FILE", help="A mean pixel or a mean file to subtract.")]
InputScale = Annotated[float | None, typer.Option(help="Multiplies the pixels, after the mean is subtracted.")]
CropsPerBatch = Annotated[int | None, typer.Option(min=1, help="Crops per batch. It does not change the result.")]


def integers(text: str, separator: str, counts: range, option: str, form: str) -> tuple[int, ...]:
    """Positive integers, such as 256:512."""
    parts = [part.strip() for part in text.lower().split(separator)]
    if len(parts) not in counts or not all(re.fullmatch("0*[1-9][0-9]{0,8}", part) for part in parts):
        raise typer.BadParameter(f'"{text}" is not of the form {form}', param_hint=option)
    return tuple(map(int, parts))


def named_shapes(texts: list[str] | None) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for text in texts or ():
        name, _, shape = text.rpartition("=")
        shapes[name] = integers(shape if name else f"={shape}", "x", range(1, 33), "--input-shape", "BLOB=NxCxHxW")
    return shapes
