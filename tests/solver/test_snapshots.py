import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from caffe_repro.proto.solver_state import read_state
from caffe_repro.solver.snapshot_files import SnapshotFiles
from tests.support.processes import CAFFE_REPRO, limit_file_size, start_command
from tests.support.training import DROPOUT, weights_in, write_net, write_solver

PLATEAU = "#@ plateau { patience_epochs: 2 max_drops: 2 } test_each_epoch: true"
WIDE = """layer { name: "wide" type: "InnerProduct" bottom: "pool1" top: "wide"
    inner_product_param { num_output: 20000 weight_filler { type: "xavier" } } }
layer { name: "silent" type: "SoftmaxWithLoss" bottom: "wide" bottom: "label" top: "silent" loss_weight: 0.1 }"""


def names(pattern="run_iter_*"):
    return sorted(path.name for path in Path().glob(pattern))


def metrics(folder):
    records = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [{k: v for k, v in r.items() if k != "images_per_second"} for r in records if r["kind"] != "start"]


def wait_for(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.is_alive() or condition(), Path("log.txt").read_text()
        assert time.monotonic() < deadline
        time.sleep(0.0005)


@pytest.mark.parametrize("snapshot_format", ["BINARYPROTO", "HDF5"])
@pytest.mark.parametrize("resumed_at", [7, 21])
def test_a_resumed_run_is_bit_identical(train, resumed_at, snapshot_format):
    """Mid-epoch, with shuffling, augmentation, dropout, no fixed seed and a plateau rule under way."""
    write_net(augmented=True, extra=DROPOUT)
    changes = {"snapshot_format": snapshot_format, "random_seed": None, "display": 3, "average_loss": 5}
    write_solver(extra=PLATEAU, gamma=0.1, snapshot=7, max_iter=45, **changes)
    suffix = ".h5" if snapshot_format == "HDF5" else ""
    train("--out", "whole")
    shutil.copytree("whole", "resumed")
    last = max(SnapshotFiles("whole/run").existing())
    Path(f"resumed/run_iter_{last}.caffemodel{suffix}").unlink()

    train("--out", "resumed", "--resume", f"resumed/run_iter_{resumed_at}.solverstate{suffix}")
    assert np.array_equal(*(weights_in(f"{run}/run_iter_{last}.caffemodel{suffix}") for run in ("whole", "resumed")))
    assert metrics("resumed") == metrics("whole")


def test_twenty_kills_always_resume_to_the_same_weights():
    write_net(augmented=True, extra=DROPOUT + WIDE)
    write_solver(snapshot=2, max_iter=240)
    command = ("train-from-prototxt", "solver.prototxt", "--resume", "--keep", 2, "--out")
    start_command(*command, "whole").join()

    files, chance, during_a_snapshot = SnapshotFiles("killed/run"), random.Random(0), 0
    for kill in range(20):
        newest = max(files.existing(), default=0)
        started = Path("log.txt").read_text().count("training samples")
        process = start_command(*command, "killed")
        wait_for(lambda: Path("log.txt").read_text().count("training samples") > started, process)  # noqa: B023
        if kill % 2:
            wait_for(lambda: max(files.existing(), default=0) > newest, process)  # noqa: B023
            wait_for(files.staging.exists, process)
        time.sleep(chance.uniform(0, 0.004 if kill % 2 else 0.03))
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        during_a_snapshot += files.staging.exists()
    start_command(*command, "killed").join()

    assert during_a_snapshot >= 3
    assert np.array_equal(weights_in("killed/run_iter_240.caffemodel"), weights_in("whole/run_iter_240.caffemodel"))
    assert "error" not in Path("log.txt").read_text()


def test_a_kill_between_the_two_renames_is_completed(train):
    train("--max-iter", 10)
    files = SnapshotFiles("run")
    files.staging.mkdir()
    Path("run_iter_10.solverstate").rename(files.staging / "run_iter_10.solverstate")
    assert "Resuming from run_iter_10.solverstate" in train("--resume").err


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_a_signal_saves_and_stops(name):
    write_solver(max_iter=10**6, snapshot_after_train="false")
    process = start_command("train-from-prototxt", "solver.prototxt")
    wait_for(Path("metrics.jsonl").exists, process)
    os.kill(process.pid, signal.SIGHUP)
    wait_for(lambda: len(names()) == 2, process)
    assert process.is_alive()
    os.kill(process.pid, getattr(signal, name))
    process.join(60)

    last = max(SnapshotFiles("run").existing())
    assert process.exitcode == 0
    assert len(names()) == 4
    assert f"Stopped at iteration {last}. To go on, run the same command with --resume" in Path("log.txt").read_text()


@pytest.mark.parametrize("snapshot_format", ["BINARYPROTO", "HDF5"])
def test_a_full_disk_leaves_the_good_snapshots(train, snapshot_format):
    write_net(extra=WIDE)
    write_solver(snapshot=2, max_iter=4, snapshot_format=snapshot_format)
    train()
    before = {name: Path(name).read_bytes() for name in names()}
    state = next(name for name in before if "2.solverstate" in name)
    process = start_command("train-from-prototxt", "solver.prototxt", "--resume", state, before=limit_file_size)
    process.join()

    assert process.exitcode == 1
    assert "error: run_iter_4.caffemodel" in Path("log.txt").read_text()
    assert "File too large" in Path("log.txt").read_text()
    assert {name: Path(name).read_bytes() for name in names()} == before
    assert names(".*partial") == []


def test_resume_passes_over_a_damaged_snapshot(train):
    write_solver(snapshot=10, max_iter=30)
    train()
    expected = weights_in("run_iter_30.caffemodel")
    os.truncate("run_iter_30.solverstate", 500)
    os.truncate("run_iter_20.caffemodel", 700)
    assert "Resuming from run_iter_10.solverstate" in train("--resume").err
    assert np.array_equal(weights_in("run_iter_30.caffemodel"), expected)


def test_a_new_run_leaves_another_runs_snapshots_unless_forced(train):
    write_solver(snapshot=10, max_iter=20)
    train()
    first = weights_in("run_iter_10.caffemodel")
    assert "another run's snapshots" in train("--seed", 2, code=1).err
    assert np.array_equal(weights_in("run_iter_10.caffemodel"), first)

    train("--seed", 2, "--force", "--max-iter", 10)
    assert names() == ["run_iter_10.caffemodel", "run_iter_10.solverstate"]
    assert not np.array_equal(weights_in("run_iter_10.caffemodel"), first)


def test_a_moved_snapshot_uses_its_own_weights(train):
    write_solver(snapshot=10, max_iter=20)
    train()
    expected = weights_in("run_iter_20.caffemodel")
    Path("moved").mkdir()
    for name in names():
        Path(name).rename(f"moved/{name}")
    train("--seed", 2)

    resume = ("--resume", "moved/run_iter_10.solverstate")
    assert "another run's snapshots" in train(*resume, code=1).err
    train(*resume, "--out", "again")
    assert np.array_equal(weights_in("again/run_iter_20.caffemodel"), expected)
    Path("moved/run_iter_10.caffemodel").unlink()
    assert "not those that were saved with it" in train(*resume, "--out", "third", code=1).err


def test_two_runs_cannot_share_a_prefix(train):
    with SnapshotFiles("run").claimed():
        assert "another run is writing snapshots here" in train(code=1).err


def test_keep_is_opt_in(train):
    write_solver(snapshot=10)
    train("--out", "all")
    train("--out", "two", "--keep", 2)
    assert list(SnapshotFiles("all/run").existing()) == [10, 20, 30, 40, 50]
    assert list(SnapshotFiles("two/run").existing()) == [40, 50]


def test_an_unwritable_folder_is_found_before_the_first_step(train):
    Path("file").touch()
    error = train("--out", "file/run", code=1).err
    assert "cannot write snapshots here" in error
    assert "Iteration" not in error


def test_too_little_disk_is_found_before_the_first_step(train):
    write_net(extra=WIDE)
    write_solver(snapshot=1, max_iter=2 * 10**9)
    assert "--keep N" in train(code=1).err
    assert names() == []


@pytest.mark.parametrize("database", ["train_lmdb", "val_lmdb"])
def test_missing_data_is_reported_before_a_small_disk(train, free_disk, database):
    free_disk(0)
    write_solver(test_iter=1, test_interval=10)
    assert "of disk" in train(code=1).err
    Path(database).rename("elsewhere")
    assert f'"{database}" not found' in train(code=1).err


def test_a_diverging_run_stops_and_saves_nothing_bad(train):
    write_solver(base_lr=1e9, weight_decay=1, snapshot=1)
    error = train(code=1).err
    saved = SnapshotFiles("run").existing()
    assert f"iteration {max(saved)}" in error
    assert 'layer "' in error
    assert all(np.isfinite(weights_in(f"run_iter_{iteration}.caffemodel")).all() for iteration in saved)


def test_a_snapshot_of_another_solver_type_is_refused(train):
    train("--max-iter", 5)
    write_solver(type='"Nesterov"')
    assert "it is from a SGD solver" in train("--resume", code=1).err


def test_snapshot_diff_holds_the_last_step(train, caffe):
    write_solver(snapshot_diff="true", max_iter=3)
    train()
    diffs = caffe.script("""
        net = caffe.proto.caffe_pb2.NetParameter.FromString(open("run_iter_3.caffemodel", "rb").read())
        out["diffs"] = np.concatenate([blob.diff for layer in net.layer for blob in layer.blobs])
    """)["diffs"]
    history = np.concatenate([blob.ravel() for blob in read_state(Path("run_iter_3.solverstate")).history])
    assert np.array_equal(np.float32(diffs), history)


def test_a_bad_image_in_mid_run_loses_nothing(train):
    options = ("--train-data", "train", "--batch-size", 1, "--max-iter", 30)
    write_solver(iter_size=2)
    train(*options, "--out", "whole")
    good = Path("train/dog/007.png").read_bytes()
    Path("train/dog/007.png").write_bytes(good[:-40])
    assert "cut short" in train(*options, code=1).err
    Path("train/dog/007.png").write_bytes(good)
    assert "Resuming from run_iter_" in train(*options, "--resume").err
    assert np.array_equal(weights_in("run_iter_30.caffemodel"), weights_in("whole/run_iter_30.caffemodel"))


def test_ctrl_c_saves_even_though_it_killed_the_logs_reader():
    write_solver(max_iter=10**6, display=1)
    process = subprocess.Popen(
        [sys.executable, *CAFFE_REPRO, "train", "-solver", "solver.prototxt"], stderr=subprocess.PIPE
    )
    assert any(b"Iteration 3" in line for line in process.stderr)
    process.stderr.close()
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 0
    assert len(names()) == 2


def test_going_back_to_an_earlier_snapshot_sets_the_later_ones_aside(train):
    write_solver(snapshot=4, max_iter=16)
    train()
    train("--resume", "run_iter_4.solverstate", "--lr", 1e-4, "--max-iter", 10)
    assert list(SnapshotFiles("run_replaced_1/run").existing()) == [8, 12, 16]
    assert "Resuming from run_iter_10.solverstate" in train("--resume").err
