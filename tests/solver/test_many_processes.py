"""Real processes, joined by gloo on the loopback interface."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from caffe_repro.solver.metrics import read_metrics
from caffe_repro.solver.snapshot_files import SnapshotFiles
from tests.support.oracle import relative_error
from tests.support.processes import CAFFE_REPRO, ON_LOOPBACK, torchrun
from tests.support.training import weights_in, write_initial_weights, write_net, write_solver

TRAIN = ["train-from-prototxt", "solver.prototxt", "--device", "cpu"]
IN_TWO = [sys.executable, *CAFFE_REPRO, *TRAIN, "--gpus", "2"]


def scores(folder):
    return [
        r[name]
        for r in read_metrics(Path(folder, "metrics.jsonl"))
        if r["kind"] == "test"
        for name in ("loss", "accuracy")
    ]


def test_two_processes_train_as_one_and_one_resumes_them(train):
    """The batch is odd, so the shares differ, and each share is split again to save memory."""
    write_net(augmented=True)
    write_solver(extra="#@ test_each_epoch: true", iter_size=2, clip_gradients=1, snapshot=15, max_iter=30)
    train("--out", "one", "--batch-size", 7)
    expected = weights_in("one/run_iter_30.caffemodel")

    log = torchrun(2, *TRAIN, "--out", "two", "--batch-size", "7", "--memory-limit", "7e-5").stderr
    assert log.count("in 2 processes") == 1
    assert "pieces" in log
    assert relative_error(weights_in("two/run_iter_30.caffemodel"), expected) < 1e-5
    assert relative_error(scores("two"), scores("one")) < 1e-5

    train("--out", "resumed", "--batch-size", 7, "--resume", "two/run_iter_15.solverstate")
    assert relative_error(weights_in("resumed/run_iter_30.caffemodel"), expected) < 1e-5


def test_gpus_option_resumes_one_process_and_stops_on_a_signal(train):
    """In a plain Caffe file batch_size is each process's, so two of 3 go on from one of 6."""
    write_initial_weights()
    write_solver(max_iter=10**6, display=1)
    train("--weights", "initial.caffemodel", "--max-iter", 5)
    process = subprocess.Popen([*IN_TWO, "--resume", "--batch-size", "3"], env=ON_LOOPBACK)
    while process.poll() is None and len(read_metrics(Path("metrics.jsonl"))) < 20:
        time.sleep(0.01)
    os.kill(process.pid, signal.SIGTERM)
    assert process.wait(60) == 0

    last = max(SnapshotFiles("run").existing())
    train("--weights", "initial.caffemodel", "--max-iter", last, "--out", "one")
    assert last > 5
    assert relative_error(*(weights_in(f"{run}/run_iter_{last}.caffemodel") for run in (".", "one"))) < 1e-5


def test_an_error_is_printed_once(train):
    train("--max-iter", 1)
    done = subprocess.run(IN_TWO, env=ON_LOOPBACK, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.count("another run's snapshots") == 1
    assert "Traceback" not in done.stderr


def test_more_gpus_than_there_are(train):
    assert "--gpus asks for 64" in train("--gpus", 64, code=1).err
