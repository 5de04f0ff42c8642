"""The paper's trained nets and its results: Tables 3 to 7. Errors are in percent, on the ILSVRC-2012 validation set."""

from dataclasses import dataclass
from typing import Literal

from caffe_repro.vgg import paper
from caffe_repro.vgg.configs import SHALLOW_B, file_stem

Protocol = Literal["center", "dense", "multi-crop", "both"]

_FINE_TUNING_RATE = 0.001


@dataclass(frozen=True)
class Stage:
    """One training run."""

    config: str
    scale: tuple[int, int] = (256, 256)
    only_fc: bool = False  # the convolutions stay frozen

    @property
    def name(self) -> str:
        low, high = self.scale
        return f"{file_stem(self.config)}_{f's{low}' if low == high else 'jitter'}{'_fc_only' * self.only_fc}"

    @property
    def label(self) -> str:
        low, high = self.scale
        return f"{self.config}, S = {low if low == high else f'[{low}, {high}]'}{', FC layers only' * self.only_fc}"

    @property
    def parent(self) -> "Stage | None":
        """The stage whose weights this one starts from."""
        if self.is_fine_tuning:
            return Stage(self.config, (384, 384) if self.scale == paper.JITTER else (256, 256))
        return Stage("A") if self.config in ("B", "C", "D", "E") else None

    @property
    def is_fine_tuning(self) -> bool:
        return self.scale != (256, 256)

    @property
    def rate(self) -> float | None:
        return _FINE_TUNING_RATE if self.is_fine_tuning else None

    def test_scales(self, several: bool) -> tuple[int, ...]:
        low, high = self.scale
        if not several:
            return ((low + high) // 2,)
        return (low - 32, low, low + 32) if low == high else paper.JITTER_TEST_SCALES


@dataclass(frozen=True)
class Row:
    table: str
    members: tuple[Stage, ...]
    several_scales: bool
    protocol: Protocol
    top_1: float | None
    top_5: float | None


def at(config: str, scale: int) -> Stage:
    return Stage(config, (scale, scale))


def jittered(config: str) -> Stage:
    return Stage(config, paper.JITTER)


SEVEN_NETS = (*(at(config, scale) for scale in (256, 384) for config in "CDE"), Stage("D", paper.JITTER, only_fc=True))
TWO_NETS = (jittered("D"), jittered("E"))

_TABLE_3 = {
    at("A", 256): (29.6, 10.4),
    at("A-LRN", 256): (29.7, 10.5),
    at("B", 256): (28.7, 9.9),
    at("C", 256): (28.1, 9.4),
    at("C", 384): (28.1, 9.3),
    jittered("C"): (27.3, 8.8),
    at("D", 256): (27.0, 8.8),
    at("D", 384): (26.8, 8.7),
    jittered("D"): (25.6, 8.1),
    at("E", 256): (27.3, 9.0),
    at("E", 384): (26.9, 8.7),
    jittered("E"): (25.5, 8.0),
}
_TABLE_4 = {
    at("B", 256): (28.2, 9.6),
    at("C", 256): (27.7, 9.2),
    at("C", 384): (27.8, 9.2),
    jittered("C"): (26.3, 8.2),
    at("D", 256): (26.6, 8.6),
    at("D", 384): (26.5, 8.6),
    jittered("D"): (24.8, 7.5),
    at("E", 256): (26.9, 8.7),
    at("E", 384): (26.7, 8.6),
    jittered("E"): (24.8, 7.5),
}

TITLES = {
    "3": "Table 3: one test scale",
    "4": "Table 4: several test scales",
    "5": "Table 5: evaluation methods",
    "6": "Table 6: ensembles",
    "5x5": "Section 4.1: small filters against large ones",
}
ROWS = (
    *(Row("3", (stage,), False, "dense", *errors) for stage, errors in _TABLE_3.items()),
    *(Row("4", (stage,), True, "dense", *errors) for stage, errors in _TABLE_4.items()),
    Row("5", (jittered("D"),), True, "dense", 24.8, 7.5),
    Row("5", (jittered("D"),), True, "multi-crop", 24.6, 7.5),
    Row("5", (jittered("D"),), True, "both", 24.4, 7.2),
    Row("5", (jittered("E"),), True, "dense", 24.8, 7.5),
    Row("5", (jittered("E"),), True, "multi-crop", 24.6, 7.4),
    Row("5", (jittered("E"),), True, "both", 24.4, 7.1),
    Row("6", SEVEN_NETS, True, "dense", 24.7, 7.5),
    Row("6", TWO_NETS, True, "dense", 24.0, 7.1),
    Row("6", TWO_NETS, True, "multi-crop", 23.9, 7.2),
    Row("6", TWO_NETS, True, "both", 23.7, 6.8),
    # The paper gives only the gap between these two: 7% in top-1 error.
    Row("5x5", (at("B", 256),), False, "center", None, None),
    Row("5x5", (at(SHALLOW_B, 256),), False, "center", None, None),
)

# Top-1 and top-5 validation error, and top-5 test error.
TABLE_7: dict[str, tuple[float | None, float | None, float | None]] = {
    "VGG, 2 nets, multi-crop and dense": (23.7, 6.8, 6.8),
    "VGG, 1 net, multi-crop and dense": (24.4, 7.1, 7.0),
    "VGG, ILSVRC submission, 7 nets, dense": (24.7, 7.5, 7.3),
    "GoogLeNet, 1 net": (None, None, 7.9),
    "GoogLeNet, 7 nets": (None, None, 6.7),
    "MSRA, 11 nets": (None, None, 8.1),
    "MSRA, 1 net": (27.9, 9.1, 9.1),
    "Clarifai, several nets": (None, None, 11.7),
    "Clarifai, 1 net": (None, None, 12.5),
    "Zeiler and Fergus, 6 nets": (36.0, 14.7, 14.8),
    "Zeiler and Fergus, 1 net": (37.5, 16.0, 16.1),
    "OverFeat, 7 nets": (34.0, 13.2, 13.6),
    "OverFeat, 1 net": (35.7, 14.2, None),
    "Krizhevsky et al., 5 nets": (38.1, 16.4, 16.4),
    "Krizhevsky et al., 1 net": (40.7, 18.2, None),
}
