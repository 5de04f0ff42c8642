"""The plan of a study, with a time estimate from a short measurement on this machine."""

import math
import time
from typing import Any

import torch

from caffe_repro.data.opening import open_records
from caffe_repro.evaluate.views import GRID
from caffe_repro.fast.module import FastNet
from caffe_repro.fast.precision import Precision
from caffe_repro.net.memory import FLOAT_BYTES, format_bytes
from caffe_repro.net.plan import Plan
from caffe_repro.net.reading import read_plan
from caffe_repro.net.summary import summarize
from caffe_repro.proto.prototxt import parse_net
from caffe_repro.reports.document import Cell, Document, Facts, Paragraph, Table
from caffe_repro.vgg.nets import deploy_net_text
from caffe_repro.vgg.results import Stage
from caffe_repro.workflows.study.design import Scoring, Study

_TYPICAL_ASPECT = 4 / 3
_FORWARD_SHARE = 1 / 3  # of a training step; frozen convolutions have no backward pass
_MACS_TO_TIME = {"cuda": 1e12, "cpu": 3e10}  # enough to fill the device, and still over in seconds


def plan_report(
    study: Study, device: torch.device, training: Precision, scoring: Precision, processes: int
) -> tuple[Document, dict[str, Any]]:
    design = study.design
    plans = {stage: read_plan(parse_net(deploy_net_text(design.variant(stage)))) for stage in study.stages}
    deepest = max(plans.values(), key=_macs)
    gpus = processes if device.type == "cuda" else 1  # on a CPU the processes share the same cores
    train_speed = gpus * _macs_per_second(deepest, device, training, design.batch_size, backward=True)
    score_speed = gpus * _macs_per_second(deepest, device, scoring, design.batch_size, backward=False)
    train_images, val_images = len(open_records(design.train_data)), len(open_records(design.val_data))

    stages: list[dict[str, Any]] = []
    for stage, plan in plans.items():
        samples = 0 if study.final_weights(stage).exists() else design.iterations(stage) * design.batch_size
        views = sum(_crops(s, design.crop) for s in study.scorings_of(stage) if not study.scores_file(s).exists())
        tests = val_images * (views + samples / train_images)
        share = _FORWARD_SHARE if stage.only_fc else 1
        stages.append(
            {
                "stage": stage.name,
                "starts_from": _start(stage, design.init),
                "iterations": samples // design.batch_size,
                "seconds": _macs(plan) * (share * samples / train_speed + tests / score_speed),
            }
        )
    total = sum(stage["seconds"] for stage in stages)
    scores = sum(len(study.scorings_of(stage)) for stage in plans) * val_images * design.classes
    disk = FLOAT_BYTES * (sum(plan.param_count for plan in plans.values()) + 6 * deepest.param_count + scores)
    rows = [(s["stage"], s["starts_from"], s["iterations"] or "done", _duration(s["seconds"])) for s in stages]
    table = Table(("Stage", "Starts from", "Iterations, at most", "Estimated time"), rows, text_columns=2)
    totals: dict[str, Cell] = {
        "Training images": train_images,
        "Validation images": val_images,
        "Classes": design.classes,
        "Rows to score": len(study.rows),
        "Estimated time": _duration(total),
        "Disk": format_bytes(disk),
    }
    document = Document("Plan of the VGG study", [table], [Facts(totals), _assumptions(device, training, processes)])
    return document, {"stages": stages, "seconds": total, "disk_bytes": disk}


def _assumptions(device: torch.device, training: Precision, processes: int) -> Paragraph:
    text = (
        f"The estimate scales a few timed passes in {training} on {device} by each stage's multiply-accumulates. It "
        "takes the data to load as fast as it is used, and every stage to run to its last iteration; the plateau rule "
        "usually ends one sooner."
    )
    if device.type != "cuda":
        text += " It says nothing about a GPU, whatever --gpus is: for that, run this command on a machine with one."
    elif processes > 1:
        text += f" It takes {processes} GPUs to be {processes} times as fast as one, which is the best case."
    return Paragraph(text)


def _start(stage: Stage, init: str) -> str:
    if stage.parent is None:
        return f"{init} weights"
    return stage.parent.name if stage.is_fine_tuning else f"seven layers of {stage.parent.name}"


def _macs(plan: Plan) -> int:
    return sum(layer.multiply_accumulates for layer in summarize(plan))


def _crops(scoring: Scoring, crop: int) -> float:
    """The cost for one image, in crops."""
    dense = 2 * _TYPICAL_ASPECT * (scoring.scale / crop) ** 2
    return {"center": 1, "multi-crop": 2 * GRID**2, "dense": dense}[scoring.method]


def _macs_per_second(
    plan: Plan, device: torch.device, precision: Precision, largest_batch: int, backward: bool
) -> float:
    """Counted in forward multiply-accumulates, whether or not the backward pass is timed too."""
    net = FastNet(plan, device=device, precision=precision)
    size = min(largest_batch, math.ceil(_MACS_TO_TIME.get(device.type, _MACS_TO_TIME["cpu"]) / _macs(plan)))
    batch = torch.randn(size, *plan.shapes[plan.inputs["data"]][1:], device=device)
    times = []
    for _ in range(3):
        start = time.perf_counter()
        with torch.set_grad_enabled(backward):
            total = net(batch)["prob"].sum()
        if backward:
            total.backward()
        total.item()  # waits for the device
        times.append(time.perf_counter() - start)
    return size * _macs(plan) / min(times)


def _duration(seconds: float) -> str:
    for unit, length in (("years", 365.25 * 86400), ("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:.0f} seconds"
