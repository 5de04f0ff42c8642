"""Runs what is missing from a study's folder. Everything it writes is atomic, so it can be killed at any time."""

import json
import logging
import shutil
from dataclasses import asdict, replace
from pathlib import Path

from caffe_repro.data.image_feed import check_scale
from caffe_repro.data.opening import open_records
from caffe_repro.data.records import LabelMap, Records
from caffe_repro.errors import CaffeReproError
from caffe_repro.evaluate.engine import Tuning
from caffe_repro.evaluate.model import load_model
from caffe_repro.evaluate.protocol import evaluate
from caffe_repro.evaluate.views import Pass
from caffe_repro.fast.precision import choose_precision
from caffe_repro.fast.world import World
from caffe_repro.files import atomic_output, read_text, write_array, write_text
from caffe_repro.progress import Tracker, untracked
from caffe_repro.reports.to_html import write_html
from caffe_repro.reports.to_markdown import markdown
from caffe_repro.solver.job import TrainOptions, read_job
from caffe_repro.solver.snapshot_files import SnapshotFiles
from caffe_repro.vgg.generate import generated_files, write_files
from caffe_repro.vgg.results import Stage
from caffe_repro.workflows.study.design import Study
from caffe_repro.workflows.study.report import study_report
from caffe_repro.workflows.training import Watcher, train

log = logging.getLogger(__name__)

_FORMAT_VERSION = 1
_SNAPSHOTS_KEPT = 2


def count_classes(train_data: Records, track: Tracker = untracked) -> int:
    indices = range(len(train_data))
    return len(train_data.class_names) or 1 + max(map(train_data.label, track(indices, len(indices), "Reading labels")))


def check_data(study: Study, allow_upscaling: bool) -> None:
    """So that a fault does not wait for the stage that meets it."""
    design = study.design
    training, validation = open_records(design.train_data), open_records(design.val_data)
    LabelMap(validation, design.classes, training.class_names)
    check_scale(training, max(design.variant(stage).scale_range[1] for stage in study.stages), allow_upscaling)
    check_scale(validation, max(s.scale for row in study.rows for s in design.scorings(row)), allow_upscaling)


def run_study(
    study: Study, options: TrainOptions, world: World, watch: Watcher | None = None, track: Tracker = untracked
) -> None:
    """`options` gives the settings that do not belong to the design, such as the precision."""
    world.from_leader(lambda: _claim(study))
    for number, stage in enumerate(study.stages, start=1):
        if not world.from_leader(study.final_weights(stage).exists):
            log.info("Stage %d of %d: net %s", number, len(study.stages), stage.label)
            _train(study, stage, options, world, watch)
        _score(study, stage, options, world, track)
        world.from_leader(lambda: write_report(study))


def write_report(study: Study) -> None:
    document, data = study_report(study)
    write_html(document, study.folder / "report.html")
    write_text(study.folder / "report.md", markdown(document))
    write_text(study.folder / "results.json", json.dumps(data, indent=1) + "\n")


def _claim(study: Study) -> None:
    path = study.folder / "study.json"
    wanted = {"format_version": _FORMAT_VERSION, **asdict(study.design)}
    if not path.exists():
        write_text(path, json.dumps(wanted, indent=1) + "\n")
        return
    try:
        stored = dict(json.loads(read_text(path)))
    except (ValueError, TypeError) as error:
        raise CaffeReproError(f"the file is damaged: {error}", path) from error
    if changed := [f"{name} was {stored.get(name)}" for name, value in wanted.items() if stored.get(name) != value]:
        raise CaffeReproError(
            f"this folder holds a study with other settings: {'; '.join(changed)}",
            study.folder,
            hint="give the same settings to go on with it, or another --out",
        )


def _train(study: Study, stage: Stage, options: TrainOptions, world: World, watch: Watcher | None) -> None:
    design, folder, variant = study.design, study.stage_folder(stage), study.design.variant(stage)
    net, _, _ = world.from_leader(lambda: write_files([variant], folder, force=True))
    parent = study.final_weights(stage.parent) if stage.parent else None
    options = replace(
        options,
        weights=[parent] if parent and stage.is_fine_tuning else (),
        init_from_a=None if stage.is_fine_tuning else parent,
        resume=True,
        keep=_SNAPSHOTS_KEPT,
        max_iter=design.iterations(stage),
        lr=stage.rate,
        seed=design.seed,
        out=folder,
    )
    job = read_job(net, options)
    # A short run needs snapshots too, if a kill is to cost only a part of it.
    job.settings.snapshot = min(job.settings.snapshot, max(1, design.iterations(stage) // 4))
    result = train(job, world, watch)
    if result.outcome == "stopped":
        raise CaffeReproError(f"stopped in stage {stage.name}", study.folder, hint="run the same command to go on")
    world.from_leader(lambda: _finish(result.weights, study.final_weights(stage), job.snapshots))


def _finish(weights: Path, final: Path, snapshots: SnapshotFiles) -> None:
    with atomic_output(final) as partial:
        shutil.copyfile(weights, partial)
    for files in snapshots.existing().values():
        for path in files:
            path.unlink()


def _score(study: Study, stage: Stage, options: TrainOptions, world: World, track: Tracker) -> None:
    missing = world.from_leader(lambda: [s for s in study.scorings_of(stage) if not study.scores_file(s).exists()])
    if not missing:
        return
    log.info("Scoring net %s", stage.label)
    _, deploy, _ = generated_files(study.design.variant(stage))
    precision = choose_precision(options.precision or "fp32", world.device)
    model = load_model(study.stage_folder(stage) / deploy, study.final_weights(stage), world.device, precision)
    passes = [Pass(model, scoring.method, scoring.scale, target) for target, scoring in enumerate(missing)]
    records = open_records(study.design.val_data)
    result = evaluate(records, passes, world, Tuning(None, options.workers, options.allow_upscaling), track)

    def save() -> None:
        write_array(study.labels_file, result.labels)
        for scoring, posteriors in zip(missing, result.posteriors, strict=True):
            write_array(study.scores_file(scoring), posteriors)

    world.from_leader(save)
