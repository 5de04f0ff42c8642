"""The paper's Table 1."""

import shlex
from pathlib import Path

LRN = "LRN"
Block = tuple[int | str, ...]  # the kernel size of each convolution, and where LRN stands

BLOCK_WIDTHS = (64, 128, 256, 512, 512)
FC_WIDTH = 4096
TOTAL_STRIDE = 32  # each block ends in a pooling that halves the sides

# fmt: off
CONFIGS: dict[str, tuple[Block, ...]] = {
    "A":     ((3,),     (3,),   (3, 3),       (3, 3),       (3, 3)),
    "A-LRN": ((3, LRN), (3,),   (3, 3),       (3, 3),       (3, 3)),
    "B":     ((3, 3),   (3, 3), (3, 3),       (3, 3),       (3, 3)),
    "C":     ((3, 3),   (3, 3), (3, 3, 1),    (3, 3, 1),    (3, 3, 1)),
    "D":     ((3, 3),   (3, 3), (3, 3, 3),    (3, 3, 3),    (3, 3, 3)),
    "E":     ((3, 3),   (3, 3), (3, 3, 3, 3), (3, 3, 3, 3), (3, 3, 3, 3)),
}
# fmt: on

# Not in Table 1: B with each pair of 3x3 layers as one 5x5 layer (the paper's section 4.1).
SHALLOW_B = "B-5x5"
ALL_CONFIGS = {**CONFIGS, SHALLOW_B: ((5,),) * 5}

# What a deeper net takes from a trained A: its first four convolutions and its FC layers.
LAYERS_SEEDED_FROM_A = ("conv1_1", "conv2_1", "conv3_1", "conv3_2", "fc6", "fc7", "fc8")


def weight_layers(config: str) -> int:
    return sum(entry != LRN for block in ALL_CONFIGS[config] for entry in block) + 3


def file_stem(config: str) -> str:
    return "vgg_" + config.lower().replace("-", "_")


def command_that_writes(path: Path) -> str | None:
    for config in ALL_CONFIGS:
        if path.name in (f"{file_stem(config)}{kind}.prototxt" for kind in ("", "_deploy", "_solver")):
            folder = "" if path.parent == Path() else f" --out {shlex.quote(str(path.parent))}"
            return f"gen-prototxt --config {config}{folder}"
    return None
