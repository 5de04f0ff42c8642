"""train, test and time, against the logs of Caffe's own tool."""

import os
import re
import signal
import time
from datetime import datetime
from pathlib import Path

import numpy as np
import pytest
import torch

from caffe_repro.cli import caffe_tool
from tests.support.processes import start_command
from tests.support.training import weights_in, write_data, write_initial_weights, write_net, write_solver

PREFIX = r"[IW]\d{4} \d\d:\d\d:\d\d\.\d{6} +\d+ [\w.]+:\d+\] "
NUMBER = r"-?\d+(?:\.\d+)?(?:e[-+]\d+)?"
TEST = ("test", "-model", "net.prototxt", "-weights", "initial.caffemodel")


@pytest.fixture(autouse=True)
def _clean_setup(_in_a_scratch_folder):
    write_data()
    write_net()
    write_solver(max_iter=4)
    write_initial_weights()


def messages(log, first):
    """From the one that starts with `first`, less those of Caffe's prefetching thread."""
    lines = [re.sub(PREFIX, "", line) for line in log.splitlines() if not re.search("data_layer|blocking_queue", line)]
    return lines[next(index for index, line in enumerate(lines) if line.startswith(first)) :]


def assert_same_lines(ours, theirs):
    assert [re.sub(NUMBER, "#", line) for line in ours] == [re.sub(NUMBER, "#", line) for line in theirs]
    untimed = [re.sub(r"\(\S+ iter/s, \S+s/", "", "\n".join(lines)) for lines in (ours, theirs)]
    np.testing.assert_allclose(*(np.float64(re.findall(NUMBER, text)) for text in untimed), rtol=2e-5)


def caffes_log(from_caffe, name, *arguments):
    def compute(caffe):
        lines = [line for line in caffe.tool("caffe", *arguments).splitlines() if re.match(PREFIX, line)]
        for path in Path().glob("run_iter_*"):
            path.unlink()
        return {"log": np.array("\n".join(line for line in lines if not re.search(r" (net|layer_factory)\.cpp", line)))}

    return str(from_caffe(f"tool_{name}", compute)["log"])


def read_by_patterns(log):
    """What parse_log.py takes from a log. It needs a time on every line from the first iteration on."""
    rows, iteration, rate = [], -1, -1.0
    for line in log[log.index("Solving") :].splitlines()[1:]:
        datetime.strptime("2024" + " ".join(line.split()[:2])[1:], "%Y%m%d %H:%M:%S.%f")
        iteration = int(found[1]) if (found := re.search(r"Iteration (\d+)", line)) else iteration
        rate = float(found[1]) if (found := re.search(f"lr = ({NUMBER})", line)) else rate
        if found := re.search(rf"(Train|Test) net output #(\d+): \S+ = ({NUMBER})", line):
            rows.append([iteration, rate, found[1] == "Test", int(found[2]), float(found[3])])
    return np.array(rows)


def read_by_position(log):
    """What parse_log.sh takes, with grep and awk."""
    lines = log.splitlines()
    assert sum("] Solving " in line for line in lines) == 1
    columns = [
        [line.split()[5].rstrip(",") for line in lines if "Testing net" in line or ", loss = " in line],
        [line.split()[10] for line in lines if "Test net output #" in line],
        [line.split("=")[1] for line in lines if ", loss = " in line],
        [line.split()[8] for line in lines if ", lr = " in line],
    ]
    assert all(columns)
    return np.array([float(word) for column in columns for word in column])


@pytest.mark.parametrize("snapshot_format", ["BINARYPROTO", "HDF5"])
def test_train_logs_what_caffe_logs(cli, from_caffe, snapshot_format):
    extra = "test_iter: 2 test_iter: 5 stepvalue: 3 stepvalue: 4 test_compute_loss: true average_loss: 2"
    fields = {"lr_policy": '"multistep"', "gamma": 0.1, "snapshot_format": snapshot_format}
    write_solver(extra=extra, test_interval=4, display=2, max_iter=8, snapshot=5, **fields)
    Path("net.prototxt").write_text(
        Path("net.prototxt").read_text().replace('top: "loss"', 'top: "loss" loss_weight: 2')
    )
    command = ("train", "-solver", "solver.prototxt", "-weights=initial.caffemodel")
    theirs, ours = caffes_log(from_caffe, f"train_{snapshot_format.lower()}", *command), cli(*command).err

    assert all(re.match(PREFIX, line) for line in ours.splitlines())
    assert ours.splitlines()[0].endswith("] Training in fp32 on cpu")
    assert "] Finetuning from initial.caffemodel" in ours
    assert_same_lines(messages(ours, "Starting Optimization"), messages(theirs, "Starting Optimization"))
    for read in (read_by_patterns, read_by_position):
        np.testing.assert_allclose(read(ours), read(theirs), rtol=2e-5)


def test_test_logs_what_caffe_logs(cli, from_caffe):
    theirs, ours = caffes_log(from_caffe, "test", *TEST, "-iterations", 3), cli(*TEST, "-iterations", 3).err
    assert_same_lines(messages(ours, "Running for"), messages(theirs, "Running for"))
    assert "so 8 are left out; -each-once" in ours
    assert "so 4 are counted twice" in cli(*TEST, "-iterations", 6).err


def test_each_record_once_is_what_whole_batches_give(cli):
    whole = cli(*TEST, "-iterations", 5).err
    Path("net.prototxt").write_text(Path("net.prototxt").read_text().replace("batch_size: 4", "batch_size: 7"))
    once = cli(*TEST, "-each_once").err
    assert_same_lines(messages(once, "Loss:"), messages(whole, "Loss:"))
    assert "Running for 3 iterations." in once
    assert not re.search("^W", whole + once, re.MULTILINE)


def test_time_logs_what_caffe_logs(cli, from_caffe):
    command = ("time", "-model", "net.prototxt", "-iterations", 2, "-phase", "TEST")
    theirs, ours = caffes_log(from_caffe, "time", *command), cli(*command).err
    forms = [[re.sub(NUMBER, "#", line) for line in messages(log, "Performing Forward")] for log in (ours, theirs)]
    assert forms[0] == [line for line in forms[1] if "_split" not in line]
    spent = {name: float(value) for name, value in re.findall(rf"\] +(.+): ({NUMBER}) ms", ours)}
    assert 0 < spent["conv1\tbackward"] < spent["Average Backward pass"] < spent["Average Forward-Backward"]
    assert spent["accuracy\tbackward"] == 0


@pytest.mark.parametrize(
    "flags",
    [
        "--solver solver.prototxt --sigint_effect=none -force=true",
        "-solver=missing -weights= -snapshot= -gpu= -solver solver.prototxt -noforce",
        "--solver=solver.prototxt -level -1 -sighup-effect stop -logtostderr=1 -iterations 3",
    ],
)
def test_every_spelling_of_a_flag(cli, flags):
    log = cli("train", *flags.split()).err
    assert Path("run_iter_4.caffemodel").exists()
    assert ("-iterations has no effect on train" in log) == ("-iterations" in flags)


@pytest.mark.parametrize(
    ("command", "code", "message"),
    [
        ("train -solvr solver.prototxt", 2, "--solvr"),
        ("train -solver", 2, "needs a value"),
        ("train -solver solver.prototxt -force=maybe", 2, "neither true nor false"),
        ("train -solver net.prototxt", 1, "this file is a net, but a solver is expected"),
        ("train -solver solver.prototxt -snapshot a -weights b", 2, "not both"),
        ("train -solver solver.prototxt -gpu 0,0", 2, "different numbers"),
        ("train -solver solver.prototxt -gpu 99", 1, "-gpu 99: torch sees"),
        ("test -model net.prototxt", 2, "--weights"),
        ("test -model renamed.prototxt -weights initial.caffemodel", 1, "no weights for these layers of the net: new"),
        ("test -model deploy.prototxt -weights initial.caffemodel", 1, "nothing feeds this layer"),
    ],
)
def test_refusals(cli, command, code, message):
    Path("renamed.prototxt").write_text(Path("net.prototxt").read_text().replace('name: "fc"', 'name: "new"'))
    Path("deploy.prototxt").write_text('input: "data" input_shape { dim: 1 }')
    assert message in cli(*command.split(), code=code).err


def test_another_runs_snapshots_need_force_and_a_snapshot_resumes(cli):
    write_solver(max_iter=4, snapshot=2)
    cli("train", "-solver", "solver.prototxt")
    first = weights_in("run_iter_4.caffemodel")
    Path("run_iter_4.caffemodel").unlink()
    assert (
        "] Resuming from run_iter_2" in cli("train", "-solver=solver.prototxt", "-snapshot=run_iter_2.solverstate").err
    )
    write_solver(max_iter=4, random_seed=2)
    assert "--force" in cli("train", "-solver", "solver.prototxt", code=1).err
    np.testing.assert_array_equal(weights_in("run_iter_4.caffemodel"), first)
    cli("train", "-solver", "solver.prototxt", "-force")
    assert not np.array_equal(weights_in("run_iter_4.caffemodel"), first)


def test_stages_reach_only_the_train_net_and_the_log_is_kept(cli):
    write_net(
        extra='layer { name: "r" type: "Reduction" bottom: "pool1" top: "r" include { stage: "b" min_level: 2 } }'
    )
    write_solver(max_iter=1, display=1, test_iter=5, test_interval=1)
    log = cli("train", "-solver", "solver.prototxt", "-stage", "a,b", "-level", 2, "-log_dir", "logs").err
    assert "Train net output #2: r = " in log
    assert "Test net output #2" not in log
    assert next(Path("logs").glob("caffe.log.INFO.*")).read_text() == log


def test_several_gpus_become_processes_that_see_only_those(cli, monkeypatch):
    launched = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr("caffe_repro.fast.launch.launch", lambda *arguments: launched.append(arguments[:2]))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6")
    cli("train", "-solver", "solver.prototxt", "-gpu", "1")
    cli("train", "-solver", "solver.prototxt", "-gpu", "2,0")
    assert launched == [(None, "cuda:1"), (2, "cuda")]
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "6,4"
    assert caffe_tool.gpu_ids("all") == [0, 1, 2]


@pytest.mark.skipif(not hasattr(signal, "SIGHUP"), reason="needs SIGHUP")
def test_a_signal_has_the_effect_that_its_flag_names():
    write_solver(max_iter=10**6, display=10)
    Path("log.txt").touch()
    process = start_command("train", "-solver", "solver.prototxt", "-sighup_effect", "stop")
    try:
        while process.is_alive() and "Iteration 10" not in Path("log.txt").read_text():
            time.sleep(0.02)
        os.kill(process.pid, signal.SIGHUP)
        process.join(60)
        assert process.exitcode == 0
    finally:
        process.kill()
    stopped, advice, done = messages(Path("log.txt").read_text(), "Optimization stopped early.")
    assert (stopped, done) == ("Optimization stopped early.", "Optimization Done.")
    assert Path(re.search(r"-snapshot (\S+),", advice)[1]).exists()


def test_test_passes_over_an_input_that_nothing_reads(cli):
    plain = cli(*TEST, "-each-once").err
    write_net(extra='layer { name: "idle" type: "Input" top: "idle" input_param { shape { dim: 1 } } }')
    assert messages(cli(*TEST, "-each-once").err, "Running for") == messages(plain, "Running for")
