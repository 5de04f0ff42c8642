"""Commands at a usual size and at ten times that, and LeNet's training beside Caffe's. CAFFE_PYTHON must be set.

python tools/benchmark/scaling.py PHOTOS/train
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import caffe_repro
from caffe_repro.data.folder_tree import read_tree
from caffe_repro.pycaffe import NetSpec, layers

OURS = Path(sys.executable).with_name("caffe-repro")
XAVIER = {"weight_filler": {"type": "xavier"}}


def seconds(arguments: str, program: Path = OURS) -> float:
    start = time.perf_counter()
    subprocess.run([program, *arguments.split()], check=True, capture_output=True)
    return time.perf_counter() - start


def write_chain(name: str, depth: int, batch: int, outputs: int) -> str:
    """A net of 3x3 convolutions and one InnerProduct, with its weights."""
    spec = NetSpec()
    top = spec.data = layers.Input(shape={"dim": [batch, 16, 32, 32]})
    for number in range(depth):
        spec[f"conv{number}"] = layers.Convolution(top, num_output=16, kernel_size=3, pad=1, **XAVIER)
        top = spec[f"tanh{number}"] = layers.TanH(spec[f"conv{number}"])
    spec.fc = layers.InnerProduct(top, num_output=outputs, **XAVIER)
    Path(f"{name}.prototxt").write_text(str(spec.to_proto()))
    caffe_repro.load_net(f"{name}.prototxt").save(f"{name}.caffemodel")
    return f"{name}.prototxt {name}.caffemodel"


def write_lenet(iterations: int) -> None:
    spec = NetSpec()
    source = {"source": "digits", "backend": 1, "batch_size": 64, "transform_param": {"scale": 1 / 256}}
    top, label = layers.Data(ntop=2, **source)
    for outputs in (20, 50):
        top = layers.Pooling(
            layers.Convolution(top, num_output=outputs, kernel_size=5, **XAVIER), kernel_size=2, stride=2
        )
    top = layers.ReLU(layers.InnerProduct(top, num_output=500, **XAVIER), in_place=True)
    spec.loss = layers.SoftmaxWithLoss(layers.InnerProduct(top, num_output=10, **XAVIER), label)
    Path("lenet.prototxt").write_text(str(spec.to_proto()))
    rule = (
        'base_lr: 0.01 momentum: 0.9 weight_decay: 0.0005 lr_policy: "fixed" display: 100 snapshot_after_train: false'
    )
    Path("solver.prototxt").write_text(f'net: "lenet.prototxt" solver_mode: CPU max_iter: {iterations} {rule}')


def main(photos: Path) -> None:
    Path("photos").symlink_to(photos)
    entries = read_tree(photos).entries
    for count in (100, 1000):
        chosen = entries[:: len(entries) // count][:count]
        Path(f"{count}.txt").write_text("".join(f"photos/{entry.name} {entry.label}\n" for entry in chosen))
    seconds("gen-prototxt --config A --width 0.25 --init glorot")
    caffe_repro.load_net("vgg_a.prototxt").save("vgg.caffemodel")
    usual, deep, wide = (
        write_chain("usual", 20, 4, 500),
        write_chain("deep", 200, 4, 500),
        write_chain("wide", 20, 40, 5000),
    )
    evaluate = "evaluate vgg_a_deploy.prototxt vgg.caffemodel --data"
    cases = {"evaluate, images": (f"{evaluate} 100.txt", f"{evaluate} 1000.txt")}
    for command in (
        "export {} --to onnx --out {}.onnx",
        "export {} --to torch --out {}",
        "verify layers {} --against caffe",
    ):
        title = command.partition(" --out")[0].replace(" {}", "")
        for what, large in (("layers", deep), ("weights and batch", wide)):
            cases[f"{title}, {what}"] = command.format(usual, f"a{len(cases)}"), command.format(large, f"b{len(cases)}")
    for title, pair in cases.items():
        small, large = map(seconds, pair)
        print(
            f"{title:52} {small:6.1f} s   at ten times {large:6.1f} s   {large / small:4.1f} times as long", flush=True
        )

    seconds("make-lmdb photos digits --raw --gray --resize 28x28")
    write_lenet(iterations=1000)
    train = "train -solver solver.prototxt"
    ours, theirs = seconds(train), seconds(train, Path(os.environ["CAFFE_PYTHON"]).with_name("caffe"))
    print(f"{'train, LeNet, 1,000 iterations':52} {ours:6.1f} s   Caffe {theirs:.1f} s   {theirs / ours:.2f}x")


if __name__ == "__main__":
    source = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main(source)
