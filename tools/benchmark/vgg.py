"""VGG inference and training, ours beside every peer that is installed, in one run.

    python tools/benchmark/vgg.py --device cpu     # set CAFFE_PYTHON and OPENCV4_PYTHON for those two peers
    python tools/benchmark/vgg.py --device cuda --images PHOTOS/train

On a GPU, ours runs by default, with each opt-in path, and in FP8. Training runs on one repeated batch, as the peers do,
with an empty kernel cache; and then from the LMDB, with the cache that this has filled.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from caffe_repro.data.parallel import usable_cores
from caffe_repro.net.reading import read_plan
from caffe_repro.vgg.configs import file_stem

NAMES = {"D": "vgg16", "E": "vgg19"}
Settings = dict[str, Any]


def command(folder: Path, *arguments: object) -> None:
    subprocess.run(
        [sys.executable, "-m", "caffe_repro.cli", *map(str, arguments)],
        cwd=folder,
        check=True,
        stderr=subprocess.DEVNULL,
    )


def write_photo_like_images(root: Path, count: int = 512) -> Path:
    """At ImageNet's usual size, and about its bytes per image."""
    random = np.random.default_rng(0)
    for number in range(count):
        (root / str(number % 2)).mkdir(parents=True, exist_ok=True)
        image = cv2.resize(random.integers(0, 256, (90, 120, 3), np.uint8), (500, 375))
        cv2.imwrite(str(root / str(number % 2) / f"{number}.jpg"), image)
    return root


def prepare(folder: Path, config: str, batch: int, on_cpu: bool) -> Settings:
    stem = folder / file_stem(config)
    data = ("--train-data", folder / "lmdb", "--val-data", folder / "lmdb")
    command(folder, "gen-prototxt", "--config", config, "--scale", "256:512", "--batch-size", batch, *data)
    files = {"net": ".prototxt", "deploy": "_deploy.prototxt", "solver": "_solver.prototxt", "onnx": ".onnx"}
    settings: Settings = {name: f"{stem}{suffix}" for name, suffix in files.items()} | {"weights": f"{stem}.caffemodel"}
    save = f"import caffe_repro; caffe_repro.load_net({settings['net']!r}).save({settings['weights']!r})"
    subprocess.run([sys.executable, "-c", save], check=True)
    if on_cpu and find_spec("onnxruntime"):
        command(folder, "export", settings["deploy"], settings["weights"], "--to", "onnx", "--out", settings["onnx"])

    layers = [
        planned for planned in read_plan(settings["deploy"]).layers if planned.specs or planned.node.type == "Pooling"
    ]
    shapes = [planned.specs[0].shape for planned in layers if planned.specs]
    pooled = [
        sum(bool(p.specs) for p in layers[:index]) - 1 for index, planned in enumerate(layers) if not planned.specs
    ]
    return settings | {"name": NAMES[config], "folder": str(folder), "weight_shapes": shapes, "pooled": pooled}


def peers(training: bool, options: argparse.Namespace) -> dict[str, tuple[str | None, str, Settings]]:
    """By title: the interpreter (None if it is not installed), the contestant, and its own settings."""
    found: dict[str, tuple[str | None, str, Settings]] = {
        "torchvision, channels-last": (sys.executable, "torchvision", {})
    }
    if options.device == "cuda":
        for mode in options.compile:
            found[f"torch.compile, {mode}"] = sys.executable, "torchvision", {"compile": mode}
        return found | {"JAX": (sys.executable if find_spec("jax") else None, "jax", {})}
    found["Caffe 1.0.0"] = os.environ.get("CAFFE_PYTHON"), "caffe", {}
    if not training:
        found["OpenCV 4 dnn"] = os.environ.get("OPENCV4_PYTHON"), "opencv", {}
        found["onnxruntime"] = sys.executable if find_spec("onnxruntime") else None, "onnxruntime", {}
    return found


def our_variants(training: bool, options: argparse.Namespace) -> dict[str, Settings]:
    if options.device == "cpu":
        return {options.precision: {"precision": options.precision}}
    triton = {"CAFFE_REPRO_TRITON": "1"}
    variants: dict[str, Settings] = {"bf16": {}, "bf16, Triton": {"environment": triton}}
    variants["fp8"] = {"precision": "fp8", "environment": triton}
    if not training:
        return variants
    variants["fp8, CUDA graphs"] = {"precision": "fp8", "environment": triton | {"CAFFE_REPRO_CUDA_GRAPHS": "1"}}
    synthetic = {title: own | {"synthetic": True} for title, own in variants.items()}
    return synthetic | {f"{title}, from the LMDB": variants[title] for title in ("bf16", "fp8")}


def measure(python: str, contestant: str, settings: Settings) -> Settings:
    program = [python, Path(__file__).with_name("contestants.py"), contestant, json.dumps(settings)]
    environment = os.environ | {"TRITON_CACHE_DIR": f"{settings['folder']}/kernels"} | settings.get("environment", {})
    done = subprocess.run(program, cwd=settings["folder"], env=environment, capture_output=True, text=True)
    if done.returncode:
        return {"failure": done.stderr.strip().rpartition("\n")[2]}
    return json.loads(done.stdout.strip().rpartition("\n")[2])


def show(title: str, result: Settings, batch: int, rivals: dict[str, Settings]) -> None:
    if "failure" in result:
        print(f"  {title:34} {result['failure']}", flush=True)
        return
    memory = f"  peak {result['peak_bytes'] / 2**30:.1f} GiB" if "peak_bytes" in result else ""
    speed = f"{result['seconds'] * 1e3:9.1f} ms {batch / result['seconds']:9.1f} images/s"
    print(f"  {title:34} {speed}  first step {result['first_step_seconds']:.1f} s{memory}", flush=True)
    if ratios := [f"{rival['seconds'] / result['seconds']:.2f}x {name}" for name, rival in rivals.items()]:
        print(f"      as fast as: {'; '.join(ratios)}", flush=True)
    for kernel, milliseconds in result.get("profile", ()):
        print(f"      {milliseconds:8.2f} ms  {kernel[:100]}")


def race(settings: Settings, options: argparse.Namespace) -> None:
    training, batch, rivals = settings["training"], settings["batch"], {}
    for title, (python, contestant, extra) in peers(training, options).items():
        result = measure(python, contestant, settings | extra) if python else {"failure": "not installed"}
        show(title, result, batch, {})
        if "seconds" in result:
            rivals[title] = result
    for title, own in our_variants(training, options).items():
        result = measure(
            sys.executable, "ours_train" if training else "ours_infer", settings | own | {"profile": options.profile}
        )
        show(f"caffe-repro, {title}", result, batch, rivals)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], required=True)
    parser.add_argument("--configs", nargs="+", choices=list(NAMES), default=["D"])
    parser.add_argument("--work", nargs="+", choices=["infer", "train"], default=["infer", "train"])
    parser.add_argument("--precision", default="fp32", help="ours on a CPU, where the peers have fp32")
    parser.add_argument("--compile", nargs="*", default=["default"], help="torch.compile's modes, on a GPU")
    parser.add_argument("--images", type=Path, help="a class-per-folder tree of full-size JPEGs to train on")
    parser.add_argument("--readings", type=int, default=5)
    parser.add_argument("--profile", action="store_true", help="list our costliest kernels")
    options = parser.parse_args()
    on_cpu = options.device == "cpu"
    precision, largest = ("fp32", 8) if on_cpu else ("bf16", 256)

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        command(folder, "make-lmdb", (options.images or write_photo_like_images(folder / "images")).resolve(), "lmdb")
        for config in options.configs:
            common = prepare(folder, config, largest, on_cpu and "infer" in options.work)
            common |= {"device": options.device, "precision": precision, "readings": options.readings, "crop": 224}
            common |= {"cores": usable_cores(), "compile": None, "profile": False, "synthetic": False}
            cases = [
                (work, batch)
                for work in options.work
                for batch in ((1, largest) if on_cpu and work == "infer" else (largest,))
            ]
            for work, batch in cases:
                print(f"{NAMES[config]}, {work}, batch {batch}, {options.device}")
                race(common | {"batch": batch, "training": work == "train"}, options)


if __name__ == "__main__":
    main()
