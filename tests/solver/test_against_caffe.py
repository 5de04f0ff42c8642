"""The same weights, data and solver file in both, with Caffe reading our LMDB and our caffemodel."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest

from caffe_repro.proto.solver_state import read_state
from tests.support.images import picture
from tests.support.oracle import relative_error
from tests.support.training import weights_in, write_initial_weights, write_solver

TYPES = {
    "SGD": {},
    "Nesterov": {},
    "AdaGrad": {"momentum": None},
    "RMSProp": {"momentum": None, "rms_decay": 0.9, "base_lr": 0.002},
    "AdaDelta": {"base_lr": 0.5},
    "Adam": {"base_lr": 0.003},
}
POLICIES = {
    "fixed": {},
    "step": {"gamma": 0.1, "stepsize": 20},
    "exp": {"gamma": 0.95},
    "inv": {"gamma": 0.1, "power": 0.75},
    "multistep": {"gamma": 0.3, "stepvalue": "[10, 10, 35]"},
    "poly": {"power": 2},
    "sigmoid": {"gamma": -0.3, "stepsize": 25},
}
TWISTS = {
    "iter_size": {"iter_size": 3},
    "clipped": {"clip_gradients": 0.3},
    "clipped_sum": {"clip_gradients": 1, "iter_size": 2},
    "l1": {"regularization_type": '"L1"'},
}


def settings(kind, policy, **twist):
    return {"type": f'"{kind}"', "lr_policy": f'"{policy}"', "delta": 1e-4, **TYPES[kind], **POLICIES[policy], **twist}


CASES = {
    **{f"{kind}_{policy}": settings(kind, policy) for kind in TYPES for policy in POLICIES},
    **{f"{kind}_{name}": settings(kind, "step", **twist) for kind in TYPES for name, twist in TWISTS.items()},
    "no_momentum": settings("SGD", "step", momentum=None),
    "old_style": settings("Nesterov", "step") | {"type": None, "solver_type": "NESTEROV"},
}


def test_fifty_iterations_of_every_rule_and_policy(train, cli, from_caffe):
    write_initial_weights()
    for name, changes in CASES.items():
        write_solver(f"{name}.prototxt", snapshot_prefix=f'"{name}"', **changes)
    theirs = from_caffe(
        "solvers",
        lambda caffe: caffe.script(f"""
            for name in {list(CASES)}:
                solver = caffe.get_solver(name + ".prototxt")
                solver.net.copy_from("initial.caffemodel")
                solver.step(50)
                out[name] = np.concatenate([b.data.ravel() for blobs in solver.net.params.values() for b in blobs])
                del solver
        """),
    )
    initial, errors = weights_in("initial.caffemodel"), {}
    for name in CASES:
        cli("train-from-prototxt", f"{name}.prototxt", "--weights", "initial.caffemodel")
        errors[name] = relative_error(weights_in(f"{name}_iter_50.caffemodel"), theirs[name])
        assert relative_error(initial, theirs[name]) > 1e-2, f"{name} hardly moves, so it proves nothing"
    print("worst:", max(errors.items(), key=lambda item: item[1]))
    assert {name: error for name, error in errors.items() if not error < 1e-4} == {}


def test_displayed_losses_and_several_test_nets(train, from_caffe):
    """Test cursors run on from one test to the next, and states choose the layers."""
    net = Path("net.prototxt").read_text()
    staged = """layer { name: "top2" type: "Accuracy" bottom: "fc" bottom: "label" top: "top2"
        accuracy_param { top_k: 2 } include { stage: "more" } }"""
    Path("net.prototxt").write_text(net + staged)
    write_initial_weights()
    tests = 'test_iter: 3 test_iter: 2 test_state {} test_state { stage: "more" }'
    write_solver(extra=tests, test_interval=4, display=2, average_loss=3, max_iter=8, iter_size=2)

    def logged(caffe):
        log = caffe.tool("caffe", "train", "-solver", "solver.prototxt", "-weights", "initial.caffemodel").splitlines()
        for path in Path().glob("run_iter_*"):
            path.unlink()
        return {
            "losses": np.array([float(line.rpartition("=")[2]) for line in log if ", loss = " in line]),
            "tests": np.array([float(line.split(" = ")[1].split()[0]) for line in log if "Test net output" in line]),
        }

    theirs = from_caffe("solver_log", logged)
    train("--weights", "initial.caffemodel")
    records = [json.loads(line) for line in Path("metrics.jsonl").read_text().splitlines()]
    losses = [record["loss"] for record in records if record["kind"] == "train"]
    scores = [r[name] for r in records if r["kind"] == "test" for name in ("accuracy", "loss", "top2") if name in r]
    assert relative_error(losses, theirs["losses"]) < 1e-4
    assert relative_error(scores, theirs["tests"]) < 1e-4


@pytest.mark.parametrize(
    ("kind", "snapshot_format"), [("SGD", "BINARYPROTO"), ("Adam", "BINARYPROTO"), ("AdaDelta", "HDF5")]
)
def test_each_resumes_the_others_snapshots(train, caffe, kind, snapshot_format):
    write_initial_weights()
    suffix = ".h5" if snapshot_format == "HDF5" else ""
    # 20 iterations are whole epochs, so Caffe's return to the first record changes nothing.
    changes = settings(kind, "multistep") | {"snapshot": 20, "snapshot_format": snapshot_format}
    write_solver("caffe.prototxt", snapshot_prefix='"theirs"', **changes)
    write_solver(**changes)
    caffe.tool("caffe", "train", "-solver", "caffe.prototxt", "-weights", "initial.caffemodel")
    expected = weights_in(f"theirs_iter_50.caffemodel{suffix}")

    train("--resume", f"theirs_iter_20.solverstate{suffix}", "--out", "resumed")
    assert relative_error(weights_in(f"resumed/run_iter_50.caffemodel{suffix}"), expected) < 1e-4

    train("--weights", "initial.caffemodel", "--max-iter", 20)
    Path(f"theirs_iter_50.caffemodel{suffix}").unlink()
    caffe.tool("caffe", "train", "-solver", "caffe.prototxt", "-snapshot", f"run_iter_20.solverstate{suffix}")
    assert relative_error(weights_in(f"theirs_iter_50.caffemodel{suffix}"), expected) < 1e-4
    assert read_state(Path(f"run_iter_20.solverstate{suffix}")).header.current_step == 2


def test_images_of_many_sizes_at_batch_1_with_tests_switched_off(train, from_caffe):
    for number in range(5):
        cv2.imwrite(f"{number}.png", picture(number, number, 8 + number, 12 - number))
    Path("list.txt").write_text("".join(f"{number}.png {number % 4}\n" for number in range(5)))
    body = Path("net.prototxt").read_text().partition('name: "conv1"')[2]
    Path("net.prototxt").write_text(f"""input: "left_over" input_shape {{ dim: 1 }}
        layer {{ name: "data" type: "ImageData" top: "data" top: "label"
            transform_param {{ scale: 0.01 }} image_data_param {{ source: "list.txt" }} }}
        layer {{ name: "conv1" {body.replace("kernel_size: 4 stride: 4", "global_pooling: true")}""")
    write_initial_weights()
    write_solver(max_iter=12, test_iter=0, test_interval=5)

    def in_caffe(caffe):
        caffe.tool("caffe", "train", "-solver", "solver.prototxt", "-weights", "initial.caffemodel")
        return {"weights": weights_in("run_iter_12.caffemodel")}

    theirs = from_caffe("many_sizes", in_caffe)["weights"]
    train("--weights", "initial.caffemodel", "--out", "ours")
    assert relative_error(weights_in("ours/run_iter_12.caffemodel"), theirs) < 1e-4
