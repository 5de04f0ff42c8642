"""Training through a recorded pass. Without a GPU, a stand-in keeps a graph's contract: fixed inputs and outputs."""

from pathlib import Path

import pytest
import torch
from torch.utils import _pytree as pytree

from caffe_repro.fast import replay
from caffe_repro.solver.metrics import read_metrics
from tests.support.oracle import relative_error
from tests.support.training import DROPOUT, weights_in, write_data, write_net, write_solver


def record_on_the_host(function):
    with torch.random.fork_rng([]):
        result = function()
    slots = [leaf.fill_(torch.nan) for leaf in pytree.tree_leaves(result)]  # recording computes nothing

    def run():
        for slot, leaf in zip(slots, pytree.tree_leaves(function()), strict=True):
            slot.copy_(leaf)

    return run, result


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("iter_size", "recordings"), [(1, 1), (2, 0)])
def test_a_replayed_run_is_the_ordinary_one(cli, monkeypatch, device, iter_size, recordings):
    write_data()
    write_net(augmented=True, extra=DROPOUT)
    write_solver(max_iter=12, iter_size=iter_size, display=4, average_loss=4, snapshot=5, test_iter=5, test_interval=7)
    train = ("train-from-prototxt", "solver.prototxt", "--device", device, "--out")
    cli(*train, "ordinary")

    recorded, record = [], replay.record if device == "cuda" else record_on_the_host
    monkeypatch.setenv("CAFFE_REPRO_CUDA_GRAPHS", "1")
    monkeypatch.setattr(replay, "record", lambda function: recorded.append(function) or record(function))
    if device == "cpu":
        is_wanted = replay.is_wanted
        monkeypatch.setattr(replay, "is_wanted", lambda plan, _: is_wanted(plan, torch.device("cuda")))
    cli(*train, "replayed")
    assert len(recorded) == recordings
    runs = ("replayed", "ordinary")
    assert relative_error(*(weights_in(f"{run}/run_iter_12.caffemodel") for run in runs)) < 1e-5
    losses = ([r["loss"] for r in read_metrics(Path(run, "metrics.jsonl")) if "loss" in r] for run in runs)
    assert relative_error(*losses) < 1e-5
