from pathlib import Path

import cv2
import numpy as np
import pytest

from caffe_repro.vgg.generate import write_files
from caffe_repro.vgg.variant import Variant
from tests.support.training import write_initial_weights

SIZES = [(90, 131), (140, 83), (77, 77), (90, 131), (95, 120)]


@pytest.fixture(autouse=True)
def _slim_nets_and_images(_in_a_scratch_folder):
    for config in ("A-LRN", "C"):
        variant = Variant(config, classes=8, crop=64, width=1 / 16, scale=(70, 90))
        write_files([variant], Path())
        write_initial_weights(f"{variant.stem}.caffemodel", f"{variant.stem}_deploy.prototxt", "TEST", gain=1.1)
    random = np.random.default_rng(0)
    for index, size in enumerate(SIZES):
        coarse = random.integers(0, 256, (5, 5, 3), np.uint8)
        cv2.imwrite(f"{index}.png", cv2.resize(coarse, size[::-1], interpolation=cv2.INTER_NEAREST))
    Path("list.txt").write_text("".join(f"{index}.png {index}\n" for index in range(len(SIZES))))


@pytest.fixture
def posteriors(cli):
    def run(*options, nets=("vgg_c",), data="list.txt"):
        pairs = [file for net in nets for file in (f"{net}_deploy.prototxt", f"{net}.caffemodel")]
        cli("evaluate", *pairs, "--data", data, "--scores", "scores.npy", *options)
        return np.load("scores.npy")

    return run
