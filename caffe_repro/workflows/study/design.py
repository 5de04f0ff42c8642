"""What a study trains and scores, at the paper's size or scaled down."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from caffe_repro.evaluate.protocol import methods_of
from caffe_repro.evaluate.views import Method
from caffe_repro.vgg import paper
from caffe_repro.vgg.configs import ALL_CONFIGS
from caffe_repro.vgg.results import ROWS, TITLES, Row, Stage
from caffe_repro.vgg.variant import Init, Variant


class Scoring(NamedTuple):
    """One net's posteriors by one method at one scale. Every row is a mean of these."""

    stage: Stage
    method: Method
    scale: int


@dataclass(frozen=True)
class Design:
    """What decides the numbers. A folder holds one design."""

    train_data: str
    val_data: str
    classes: int
    width: float = 1.0
    crop: int = paper.CROP
    batch_size: int = paper.BATCH
    max_iter: int = paper.ITERATIONS
    fine_tune_iter: int = paper.ITERATIONS
    init: Init = "gaussian"
    seed: int = 0

    def variant(self, stage: Stage) -> Variant:
        low, high = (paper.scaled(side, self.crop) for side in stage.scale)
        settings = (self.init, self.batch_size, self.train_data, self.val_data)
        return Variant(
            stage.config,
            self.classes,
            self.crop,
            self.width,
            (low, high),
            *settings,
            train_convolutions=not stage.only_fc,
        )

    def iterations(self, stage: Stage) -> int:
        return self.fine_tune_iter if stage.is_fine_tuning else self.max_iter

    def scales(self, stage: Stage, row: Row) -> list[int]:
        return [paper.scaled(side, self.crop) for side in stage.test_scales(row.several_scales)]

    def scorings(self, row: Row) -> list[Scoring]:
        methods = methods_of(row.protocol)
        return [
            Scoring(stage, method, scale)
            for stage in row.members
            for method in methods
            for scale in self.scales(stage, row)
        ]


@dataclass(frozen=True)
class Study:
    design: Design
    folder: Path
    nets: tuple[str, ...] = tuple(ALL_CONFIGS)
    tables: tuple[str, ...] = tuple(TITLES)

    @property
    def rows(self) -> list[Row]:
        return [row for row in ROWS if row.table in self.tables and all(s.config in self.nets for s in row.members)]

    @property
    def stages(self) -> list[Stage]:
        """Each after the one that it starts from."""
        return list(dict.fromkeys(stage for row in self.rows for member in row.members for stage in _lineage(member)))

    def scorings_of(self, stage: Stage) -> list[Scoring]:
        return list(dict.fromkeys(s for row in self.rows for s in self.design.scorings(row) if s.stage == stage))

    def stage_folder(self, stage: Stage) -> Path:
        return self.folder / stage.name

    def final_weights(self, stage: Stage) -> Path:
        """It exists only once the stage has finished."""
        return self.stage_folder(stage) / "final.caffemodel"

    def scores_file(self, scoring: Scoring) -> Path:
        return self.stage_folder(scoring.stage) / f"{scoring.method}_q{scoring.scale}.npy"

    @property
    def labels_file(self) -> Path:
        return self.folder / "labels.npy"


def _lineage(stage: Stage) -> list[Stage]:
    return [*_lineage(stage.parent), stage] if stage.parent else [stage]
