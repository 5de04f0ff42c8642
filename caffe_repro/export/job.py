"""One export from start to finish. Nothing reaches the output path until it has passed its check."""

import logging
import shutil
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from caffe_repro.errors import CaffeReproError, StrPath, counted, some_of
from caffe_repro.export.checking import make_examples
from caffe_repro.export.free_axes import has_free_axis
from caffe_repro.export.scope import plan_export, read_inputs
from caffe_repro.export.source import SOURCE_FILE, WEIGHTS_FILE, describe
from caffe_repro.export.support import TARGETS, Target
from caffe_repro.export.to_torch import write_torch
from caffe_repro.export.tracing import trace_net
from caffe_repro.files import atomic_output, os_errors
from caffe_repro.net.matching import match_weights
from caffe_repro.net.module import Net
from caffe_repro.net.reading import read_graph
from caffe_repro.proto.prototxt import NetFile
from caffe_repro.proto.schema import Shape
from caffe_repro.proto.weights import read_weights

log = logging.getLogger(__name__)


def export_net(
    net: NetFile | StrPath,
    weights: StrPath,
    target: Target,
    out: StrPath,
    *,
    outputs: Sequence[str] = (),
    input_shapes: Mapping[str, Shape] | None = None,
    stages: Iterable[str] = (),
    level: int = 0,
    force: bool = False,
) -> float:
    """Writes an ONNX file or a PyTorch folder, and returns its largest error against the reference net."""
    if target not in TARGETS:
        raise CaffeReproError(f'unknown export "{target}"', hint=f"use one of {some_of(TARGETS)}")
    out = Path(out)
    if target == "onnx":
        from caffe_repro.export.to_onnx import data_file, write_onnx  # needs the extra

        files = [data_file(out), out] if out.name else [out]
    else:
        files = [out / WEIGHTS_FILE, out / SOURCE_FILE]
    _check_room(files, force)

    plan = plan_export(read_graph(net, "TEST", stages, level), target, outputs, input_shapes or {})
    reference = Net(plan, match_weights(plan, [read_weights(weights)]))
    log.info("Tracing %s", counted(len(plan.layers), "layer"))
    trace, axes = trace_net(reference, read_inputs(plan), free_size=target == "torch")
    if fixed := [name for name, pattern in trace.patterns.items() if not has_free_axis(pattern[:2])]:
        log.warning("The export takes only one batch size for %s", some_of(fixed))
    if trace.stateful:
        log.warning(
            "Caffe carries the state of %s from one pass to the next, and the export does not. "
            "To run a sequence in pieces, set expose_hidden and pass the state in",
            some_of(node.name for node in trace.stateful),
        )

    log.info("Running the reference net")
    examples = make_examples(reference, axes)
    log.info("Converting, and checking on inputs of %s", " and of ".join(dict.fromkeys(map(str, examples))))
    with os_errors("write", tempfile.gettempdir()), tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        if target == "onnx":
            error = write_onnx(trace, reference, axes.example, examples, scratch / out.name)
        else:
            error = write_torch(trace, plan.graph, examples, scratch)
        _publish(scratch, [file for file in files if (scratch / file.name).exists()])
    log.info("Wrote %s; its largest relative error against the reference net was %.1e", out, error)
    for line in describe(trace):
        log.info("  %s", line)
    log.info("  It does no preprocessing: no resizing, channel swap or mean subtraction")
    return error


def _check_room(files: list[Path], force: bool) -> None:
    for file in files:
        with os_errors("write", file):
            if file.is_dir():
                raise CaffeReproError("is a folder, where a file is to be written", file)
            if file.exists() and not force:
                raise CaffeReproError("already exists", file, hint="to replace it, add --force")
            if not (parent := next(folder for folder in file.absolute().parents if folder.exists())).is_dir():
                raise CaffeReproError("is a file, where a folder is needed", parent)


def _publish(scratch: Path, files: list[Path]) -> None:
    """All are copied before any gets its name, so a full disk leaves the old files as they were."""
    with ExitStack() as stack:
        for file in files:
            shutil.copyfile(scratch / file.name, stack.enter_context(atomic_output(file)))
