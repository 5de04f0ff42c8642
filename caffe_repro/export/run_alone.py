"""A script that runs an exported model.py as its users will, in a process that cannot import caffe_repro.

Arguments: the model's file, then pairs of files to read inputs from and write outputs to.
"""

import runpy
import sys
from collections.abc import Sequence

import torch


@torch.no_grad()
def run(model: str, files: Sequence[str]) -> None:
    net = runpy.run_path(model)["load"]()
    for inputs, outputs in zip(files[::2], files[1::2], strict=True):
        torch.save(net(*torch.load(inputs)), outputs)


if __name__ == "__main__":
    sys.modules["caffe_repro"] = None  # type: ignore[assignment]  # makes any import of it fail
    run(sys.argv[1], sys.argv[2:])
