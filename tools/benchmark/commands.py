"""Times the commands and entry points that need no GPU, beside Caffe's tools where CAFFE_PYTHON is set.

python tools/benchmark/commands.py PHOTOS/train
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from caffe_repro.data.folder_tree import read_tree

SCRIPTS = Path(sys.executable).parent
TIMED_IN_PYTHON = """
import re, sys, time
from pathlib import Path
from caffe_repro import load_net

def kilobytes(field):
    return int(re.search(field + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

load_net("vgg_d.prototxt", input_shapes={"data": (1, 3, 32, 32), "label": (1,)})  # so that all is imported
before, saving = kilobytes("VmRSS"), sys.argv[1] == "save"
net = load_net("vgg_d.prototxt") if saving else None
start = time.perf_counter()
net.save("w") if saving else load_net("vgg_d_deploy.prototxt", "w")
spent, peak = time.perf_counter() - start, (kilobytes("VmHWM") - before) * 1024 / Path("w").stat().st_size
print(f"{sys.argv[1] + ' a 553 MB caffemodel':44} {spent:6.2f} s   peak memory {peak:.1f}x its size")
"""


def seconds(program: Path, arguments: str, output: str = "") -> float:
    """The best of three."""
    times = []
    for _ in range(3):
        if output:
            shutil.rmtree(output, ignore_errors=True)
        start = time.perf_counter()
        subprocess.run([program, *arguments.split()], check=True, capture_output=True)
        times.append(time.perf_counter() - start)
    return min(times)


def main(photos: Path) -> None:
    files = read_tree(photos)
    Path("photos").symlink_to(photos)
    Path("list.txt").write_text("".join(f"{entry.name} {entry.label}\n" for entry in files.entries))
    print(f"{'gen-prototxt --config all':44} {seconds(SCRIPTS / 'gen-prototxt', '--config all'):6.2f} s")
    convert = "make-lmdb list.txt ours --root photos"
    for title, ours, theirs in (
        ("--help", "--help", ""),
        ("inspect", "inspect vgg_e.prototxt", ""),
        ("verify paper", "verify paper", ""),
        ("make-lmdb, files' bytes", convert, "convert_imageset -encoded photos/ list.txt theirs"),
        ("mean, encoded", "mean ours m", "compute_image_mean theirs m"),
        (
            "make-lmdb, raw at 256x256",
            f"{convert} --raw --resize 256x256",
            "convert_imageset -resize_height 256 -resize_width 256 photos/ list.txt theirs",
        ),
        ("mean, raw", "mean ours m", "compute_image_mean theirs m"),
        ("mean, raw, five times the records", "mean five m", "compute_image_mean five m"),
    ):
        if "five" in ours:
            Path("five.txt").write_text(Path("list.txt").read_text() * 5)
            making = "make-lmdb five.txt five --root photos --raw --resize 256x256"
            subprocess.run([SCRIPTS / "caffe-repro", *making.split()], check=True, capture_output=True)
        writes = ours.startswith("make-lmdb")
        own = seconds(SCRIPTS / "caffe-repro", ours, "ours" * writes)
        beside = ""
        if theirs and (python := os.environ.get("CAFFE_PYTHON")):
            tool, _, arguments = theirs.partition(" ")
            other = seconds(Path(python).with_name(tool), arguments, "theirs" * writes)
            beside = f"   {tool} {other:.2f} s, {other / own:.2f}x"
        print(f"{title:44} {own:6.2f} s{beside}", flush=True)
    for work in ("save", "load"):
        subprocess.run([sys.executable, "-c", TIMED_IN_PYTHON, work], check=True)


if __name__ == "__main__":
    source = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main(source)
