"""Whether the paper's claims held, judged on the same images for both sides of each comparison."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from caffe_repro.evaluate.error_rates import Z_95
from caffe_repro.vgg.configs import SHALLOW_B
from caffe_repro.vgg.results import ROWS, SEVEN_NETS, TWO_NETS, Protocol, Row, Stage, at, jittered

Pairs = tuple[tuple[Row, Row], ...]  # the side that would gain, and its baseline
Verdict = Literal["held", "did not hold", "inconclusive", "not run"]


@dataclass(frozen=True)
class Claim:
    text: str
    comparison: str
    tests: tuple[Pairs, ...]  # each must show a gain, averaged over its pairs
    expects_gain: bool = True


@dataclass(frozen=True)
class Finding:
    claim: Claim
    verdict: Verdict
    gain: float | None = None  # in top-1 accuracy, in the claim's weakest test
    margin: float | None = None  # half the 95% interval


def _row(table: str, members: Stage | tuple[Stage, ...], protocol: Protocol = "dense") -> Row:
    members = members if isinstance(members, tuple) else (members,)
    return next(row for row in ROWS if (row.table, row.members, row.protocol) == (table, members, protocol))


def _single(*pairs: tuple[Stage, Stage]) -> Pairs:
    return tuple((_row("3", better), _row("3", baseline)) for better, baseline in pairs)


CLAIMS = (
    Claim("Depth helps", "B to E against A", (_single(*((at(config, 256), at("A", 256)) for config in "BCDE")),)),
    Claim("LRN does not help", "A-LRN against A", (_single((at("A-LRN", 256), at("A", 256))),), expects_gain=False),
    Claim(
        "Scale jitter helps",
        "jittered C to E against the better fixed scale",
        tuple(_single(*((jittered(config), at(config, scale)) for config in "CDE")) for scale in (256, 384)),
    ),
    Claim(
        "Dense and multi-crop complement each other",
        "both against the better one alone",
        tuple(
            tuple((_row("5", net, "both"), _row("5", net, alone)) for net in TWO_NETS)
            for alone in ("dense", "multi-crop")
        ),
    ),
    Claim(
        "Ensembles help",
        "each ensemble against its best member",
        tuple(
            ((_row("6", nets), _row("4", net)),) for nets in (TWO_NETS, SEVEN_NETS) for net in nets if not net.only_fc
        ),
    ),
    Claim(
        "Two 3x3 layers beat one 5x5",
        "B against its shallow variant",
        (((_row("5x5", at("B", 256), "center"), _row("5x5", at(SHALLOW_B, 256), "center")),),),
    ),
)


def judge(claim: Claim, misses: Mapping[Row, NDArray[np.bool_]]) -> Finding:
    """The interval covers the choice of test images, not the choice of seed."""
    if not all(row in misses for pairs in claim.tests for pair in pairs for row in pair):
        return Finding(claim, "not run")
    by_test = [
        np.mean([misses[baseline].astype(float) - misses[better] for better, baseline in pairs], axis=0)
        for pairs in claim.tests
    ]
    gains = min(by_test, key=lambda per_image: per_image.mean())
    gain, margin = float(gains.mean()), float(Z_95 * gains.std() / math.sqrt(len(gains)))
    verdict: Verdict
    if claim.expects_gain:
        verdict = "held" if gain > margin else "did not hold" if gain <= 0 else "inconclusive"
    else:
        verdict = "did not hold" if gain > margin else "held" if gain <= 0 else "inconclusive"
    return Finding(claim, verdict, gain, margin)
