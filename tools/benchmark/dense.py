"""Dense evaluation at Q = 256, 384 and 512, beside a plain loop over the images in PyTorch.

    python tools/benchmark/dense.py LIST_OR_FOLDER --device cuda --precision bf16

It downloads timm/vgg16.tv_in1k. Both sides are timed on a second pass, from the files to the posteriors.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import timm
import torch

from caffe_repro.data import images
from caffe_repro.data.opening import open_records
from caffe_repro.data.records import Records
from caffe_repro.evaluate.error_rates import error_rate
from caffe_repro.evaluate.model import load_model
from caffe_repro.evaluate.protocol import evaluate, plan_passes
from caffe_repro.fast.precision import choose_device, choose_precision
from caffe_repro.fast.world import World
from caffe_repro.vgg.paper import JITTER_TEST_SCALES
from caffe_repro.workflows.import_weights import import_weights

SOURCE = "timm/vgg16.tv_in1k"


def plain_loop(records: Records, device: torch.device, dtype: torch.dtype) -> Callable[[], np.ndarray]:
    """timm's VGG already has convolutions for fc6 and fc7, and averages over positions before fc8."""
    model = timm.create_model(f"hf-hub:{SOURCE}", pretrained=True).eval().to(device, dtype)
    mean, std = (255 * torch.tensor(model.pretrained_cfg[key], device=device) for key in ("mean", "std"))

    def posterior(image: np.ndarray, scale: int) -> torch.Tensor:
        rgb = torch.from_numpy(images.resize_short_side(image, scale)).to(device).flip(2)
        x = ((rgb - mean) / std).permute(2, 0, 1).to(dtype)
        return model(torch.stack([x, x.flip(2)])).float().softmax(1).mean(0)

    @torch.no_grad()
    def run() -> np.ndarray:
        decoded = (records.read(index)[0] for index in range(len(records)))
        return torch.stack([sum(posterior(image, q) for q in JITTER_TEST_SCALES) for image in decoded]).cpu().numpy()

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--device")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    options = parser.parse_args()
    world, records = World(choose_device(options.device)), open_records(options.data)
    with tempfile.TemporaryDirectory() as folder:
        files = import_weights(SOURCE, Path(folder))
        names = dict.fromkeys(["fp32", options.precision])
        models = {name: load_model(*files, world.device, choose_precision(name, world.device)) for name in names}
    passes = {name: plan_passes([model], records, "dense", [JITTER_TEST_SCALES]) for name, model in models.items()}
    labels = evaluate(records, plan_passes([models["fp32"]], records, "center"), world).labels

    runs = {
        f"ours, {name}": lambda own=own: evaluate(records, own, world).posteriors[0] for name, own in passes.items()
    }
    dtype = torch.bfloat16 if options.precision == "bf16" else torch.float32
    runs[f"plain loop, {options.precision}"] = plain_loop(records, world.device, dtype)
    for title, run in runs.items():
        run()
        start = time.perf_counter()
        posteriors = run()
        speed = len(records) / (time.perf_counter() - start)
        top_1, top_5 = (error_rate(posteriors, labels, k).rate for k in (1, 5))
        print(f"{title:18} {speed:8.2f} images/s   top-1 {top_1:.2%}   top-5 {top_5:.2%}", flush=True)


if __name__ == "__main__":
    main()
