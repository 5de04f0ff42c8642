import json
import time
from pathlib import Path

import numpy as np
import pytest

from caffe_repro.proto.weights import read_weights
from caffe_repro.vgg.results import ROWS
from caffe_repro.workflows.study.claims import CLAIMS, judge
from tests.support.images import write_tree
from tests.support.processes import start_command

SCALED_DOWN = ("--width", 0.03, "--crop", 32, "--batch-size", 4, "--max-iter", 4)
STUDY = ("reproduce", "--train-data", "train", "--val-data", "val", *SCALED_DOWN, "--out")


@pytest.fixture(autouse=True)
def _data(_in_a_scratch_folder):
    write_tree(Path("train"), per_class=4, size=(40, 50))
    write_tree(Path("val"), per_class=1, size=(40, 50), seed=1)


def blobs(stage, folder="whole"):
    layers = read_weights(f"{folder}/{stage}/final.caffemodel").layers
    return {layer.name: layer.blobs[0].values for layer in layers if layer.blobs}


def test_the_whole_study_survives_being_killed(cli):
    start_command(*STUDY, "whole").join()
    for moment in ("vgg_b_s256/*.caffemodel", "vgg_d_s384/final.caffemodel"):
        process = start_command(*STUDY, "killed")
        while process.is_alive() and not any(Path("killed").glob(moment)):
            time.sleep(0.001)
        process.kill()
        process.join()
        assert "not run" in Path("killed/report.html").read_text()
    start_command(*STUDY, "killed").join()

    whole, killed = (json.loads(Path(folder, "results.json").read_text()) for folder in ("whole", "killed"))
    assert killed == whole
    assert [sum(row["was_run"] for row in whole["rows"] if row["table"] == table) for table in "3456"] == [12, 10, 6, 4]
    for scores in Path("whole").glob("*/*.npy"):
        assert np.array_equal(np.load(scores), np.load(Path("killed", *scores.parts[1:])))
    page = Path("killed/report.html").read_text()
    assert "not run" not in page
    assert all(text in page for text in ("These figures are not ImageNet", "Table 7", "GoogLeNet", "Depth helps"))

    before, after = blobs("vgg_d_s384"), blobs("vgg_d_jitter_fc_only")
    assert [name for name in before if not np.array_equal(before[name], after[name])] == ["fc6", "fc7", "fc8"]

    members = [
        f"whole/vgg_{c}_jitter/{name}" for c in "de" for name in (f"vgg_{c}_deploy.prototxt", "final.caffemodel")
    ]
    command = ("evaluate", *members, "--data", "val", "--method", "both", "--scales", "37,55,73", "--scores", "e.npy")
    last_row = [row for row in whole["rows"] if row["table"] == "6"][-1]
    assert json.loads(cli(*command, "--json").out)["top1_error"] == last_row["top1_error"]
    cached = [np.load(file) for c in "de" for file in Path(f"whole/vgg_{c}_jitter").glob("*.npy")]
    assert np.allclose(np.load("e.npy"), np.mean(cached, axis=0), atol=1e-6)


def test_rows_that_were_not_asked_for_are_shown_as_not_run(cli):
    result = json.loads(cli(*STUDY, "part", "--nets", "a,A-LRN", "--json").out)
    assert sum(row["was_run"] for row in result["rows"]) == 2
    assert [claim["verdict"] == "not run" for claim in result["claims"]] == [True, False, True, True, True, True]
    assert "seed was 0" in cli(*STUDY, "part", "--seed", 1, code=1).err


def test_a_dry_run_plans_and_writes_nothing(cli):
    plan = json.loads(cli(*STUDY, "plan", "--dry-run", "--json").out)
    starts = {stage["stage"]: stage["starts_from"] for stage in plan["stages"]}
    assert len(starts) == 14
    assert (starts["vgg_e_s256"], starts["vgg_e_jitter"]) == ("seven layers of vgg_a_s256", "vgg_e_s384")
    assert plan["seconds"] > 0
    assert not Path("plan").exists()


@pytest.mark.parametrize(
    ("mended", "spoilt", "depth", "lrn"),
    [(40, 0, "held", "did not hold"), (6, 5, "inconclusive", "inconclusive"), (0, 3, "did not hold", "held")],
)
def test_verdicts(mended, spoilt, depth, lrn):
    baseline = np.arange(200) < 100
    changed = (np.arange(200) >= mended) & (np.arange(200) < 100 + spoilt)
    for claim, verdict in zip(CLAIMS[:2], (depth, lrn), strict=True):
        misses = {row: found for pair in claim.tests[0] for row, found in zip(pair, (changed, baseline), strict=True)}
        assert judge(claim, misses).verdict == verdict


def test_two_methods_must_beat_the_better_one_to_complement_each_other():
    wrong = {"dense": 70, "multi-crop": 50, "both": 51}
    misses = {row: np.arange(100) < wrong[row.protocol] for row in ROWS if row.table == "5"}
    finding = judge(CLAIMS[3], misses)
    assert (finding.verdict, finding.gain) == ("did not hold", pytest.approx(-0.01))


def test_the_estimate_gains_from_frozen_layers_and_not_from_processes_on_one_cpu(cli, monkeypatch):
    monkeypatch.setattr("caffe_repro.workflows.study.estimate._macs_per_second", lambda *_, **__: 1e6)
    command = (*STUDY, "plan", "--dry-run", "--json", "--device", "cpu", "--fine-tune-iter", 1000)
    alone, shared = (json.loads(cli(*command, "--gpus", count).out) for count in (1, 8))
    assert shared == alone
    seconds = {stage["stage"]: stage["seconds"] for stage in alone["stages"]}
    assert seconds["vgg_d_jitter_fc_only"] < 0.6 * seconds["vgg_d_s384"]
