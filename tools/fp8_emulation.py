"""The FP8 kernels' arithmetic in plain PyTorch: the tests' reference, and a way to judge accuracy without a GPU.

    python -m tools.fp8_emulation PHOTOS/train PHOTOS/val

That trains a slim VGG-16 from three seeds, with its convolutions rounded as in bf16 and as in FP8.
With --evaluate NET WEIGHTS DATA it scores a trained net in both instead.
"""

import argparse
import math
import os
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor

from caffe_repro.data.augment import Crops
from caffe_repro.data.opening import open_records
from caffe_repro.evaluate.error_rates import error_rate
from caffe_repro.evaluate.model import load_model
from caffe_repro.evaluate.protocol import evaluate, plan_passes
from caffe_repro.fast.world import World
from caffe_repro.solver.job import TrainOptions, read_job
from caffe_repro.vgg.generate import write_files
from caffe_repro.vgg.variant import Variant
from caffe_repro.workflows.training import train

BF16, VALUES, GRADIENTS = torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2
CPU = World(torch.device("cpu"))


def rounded(values: Tensor, dtype: torch.dtype, bound: float | None = None) -> Tensor:
    """The gradient passes straight through."""
    plain, scale = values.detach(), 1.0
    if dtype != BF16:
        scale = 2.0 ** math.frexp(largest(plain) if bound is None else bound)[1] / (256 if dtype == VALUES else 32768)
    result = (plain / scale).to(dtype).float() * scale
    return result + (values - plain) if values.requires_grad else result


def largest(values: Tensor) -> float:
    return float(values.detach().abs().max())


def gain(weight: Tensor, summed_axis: int) -> float:
    return largest(weight.detach().abs().sum((summed_axis, 2, 3)))


def run(x: Tensor | Crops, params: Sequence[Tensor], pools: Sequence[bool], fp8: bool = True) -> Tensor:
    """Takes the place of `caffe_repro.fast.kernels.stack.run`."""
    values, gradients = (VALUES, GRADIENTS) if fp8 else (BF16, BF16)
    x, seen = (x.finished(), float(x.largest)) if isinstance(x, Crops) else (x.float(), largest(x))
    reads_pixels, last, bounds = x.shape[1] <= 3, len(pools) - 1, {}
    x = rounded(x, BF16 if reads_pixels else values)

    def round_gradient(index: int, diff: Tensor) -> Tensor:
        bounds[index - 1] = largest(diff) * gain(params[2 * index], 0)
        return diff if reads_pixels and not last else rounded(diff, gradients, bounds.get(index))

    for index, (weight, bias, pool) in enumerate(zip(params[::2], params[1::2], pools, strict=True)):
        filters = rounded(weight, BF16 if reads_pixels and not index else values)
        y = F.conv2d(x, filters, padding=weight.shape[2] // 2)
        if y.requires_grad:
            y.register_hook(partial(round_gradient, index))
        y = (y + bias[:, None, None]).relu()
        y = F.max_pool2d(y, 2, ceil_mode=True) if pool else y
        x = rounded(y, BF16 if index == last else values, seen * gain(weight, 1) + largest(bias))
        if x.requires_grad:
            x = x * (x > 0)  # the backward pass takes the ReLU's mask from the rounded value
        seen = largest(y)
    return x.to(BF16)


def errors(net: Path, weights: Path, data: Path) -> str:
    records = open_records(data)
    scored = evaluate(records, plan_passes([load_model(net, weights, CPU.device, "fp8")], records, "center"), CPU)
    return "   ".join(f"top-{k} error {error_rate(scored.posteriors[0], scored.labels, k).rate:.1%}" for k in (1, 5))


def train_and_score(train_data: Path, val_data: Path, seed: int) -> str:
    classes = len(open_records(train_data).class_names)
    variant = Variant("D", classes, crop=32, width=0.25, init="glorot", batch_size=64)
    with tempfile.TemporaryDirectory() as folder:
        net, deploy, _ = write_files([variant], Path(folder), force=False)
        data = {"train_data": train_data, "val_data": val_data, "out": Path(folder)}
        options = TrainOptions(max_iter=1200, seed=seed, precision="fp8", **data)
        job = read_job(net, options)
        job.settings.ClearField("plateau")  # the rate falls to 0, or the last few updates would decide the score
        job.settings.lr_policy, job.settings.power = "poly", 0.5
        return errors(deploy, train(job, CPU).weights, val_data)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--evaluate", action="store_true")
    parser.add_argument("paths", nargs="+", type=Path)
    options = parser.parse_args()
    jobs: dict[str, Callable[[], str]] = {f"seed {s}": partial(train_and_score, *options.paths, s) for s in range(3)}
    os.environ["TRITON_INTERPRET"] = "1"  # lets a CPU ask for fp8
    for title, job in ({"centre crop": partial(errors, *options.paths)} if options.evaluate else jobs).items():
        for name in ("bf16", "fp8"):
            with (
                patch("caffe_repro.fast.kernels.stack.run", partial(run, fp8=name == "fp8")),
                patch("caffe_repro.net.patterns._TILE_CHANNELS", 16),  # so that all of a slim net's layers count
                patch("caffe_repro.fast.precision._MOST_ROWS_IN_FP32", math.inf),  # most CPUs are slow in bf16
            ):
                print(f"{title}, {name:4}   {job()}", flush=True)


if __name__ == "__main__":
    main()
