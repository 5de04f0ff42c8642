"""The standalone PyTorch export: a source file and its weights."""

import logging
import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

from caffe_repro.export import run_alone
from caffe_repro.export.checking import TOLERANCE, Example, outputs_are_blind
from caffe_repro.export.ir import Trace
from caffe_repro.export.source import SOURCE_FILE, WEIGHTS_FILE, write_source
from caffe_repro.graph.ir import Graph
from caffe_repro.net.module import to_array

log = logging.getLogger(__name__)


def write_torch(trace: Trace, graph: Graph, examples: list[Example], folder: Path) -> float:
    """Writes the two files into `folder`, runs them, and returns the largest error."""
    source = write_source(trace, graph)
    (folder / SOURCE_FILE).write_text(source.text, encoding="utf-8", newline="\n")
    save_file(source.tensors, folder / WEIGHTS_FILE)

    files = [(folder / f"inputs{index}.pt", folder / f"outputs{index}.pt") for index in range(len(examples))]
    for example, (inputs, _) in zip(examples, files, strict=True):
        torch.save([torch.from_numpy(array) for array in example.inputs.values()], inputs)
    _run_alone(str(folder / SOURCE_FILE), [str(file) for pair in files for file in pair], graph)

    largest = 0.0
    for example, (_, outputs) in zip(examples, files, strict=True):
        errors = example.errors({name: to_array(top) for name, top in torch.load(outputs).items()})
        for name, error in errors.items():
            if error > TOLERANCE:
                raise graph.producers[graph.blobs[name]].origin.error(
                    f'for inputs of {example}, the PyTorch export\'s "{name}" differs from the reference '
                    f"by {error:.1e}, so nothing was written",
                    hint="export earlier blobs with --output to find the first layer that differs",
                )
        largest = max(largest, *errors.values())
    if outputs_are_blind(examples):
        log.warning("The net gave the same outputs for different random inputs, so the check says little")
    return largest


def _run_alone(model: str, files: list[str], graph: Graph) -> None:
    # -P keeps this package's folder off the script's import path.
    command = [sys.executable, "-P", "-B", run_alone.__file__, model, *files]
    run = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if run.returncode:
        last_line = run.stderr.strip().rpartition("\n")[2] or f"exit status {run.returncode}"
        raise graph.origin.error(f"its PyTorch export does not run ({last_line}), so nothing was written")
