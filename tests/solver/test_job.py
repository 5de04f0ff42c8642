"""Files, options, and what the user is told."""

import json
import re
from pathlib import Path

import cv2
import numpy as np
import pytest

from caffe_repro import load_net
from caffe_repro.proto.prototxt import read_solver
from caffe_repro.proto.weights import read_weights
from caffe_repro.solver.settings import check_settings
from tests.support.images import CLASSES, write_tree
from tests.support.oracle import relative_error
from tests.support.training import weights_in, write_net, write_solver

SLIM = (
    "--classes",
    4,
    "--crop",
    32,
    "--width",
    0.0625,
    "--batch-size",
    8,
    "--train-data",
    "train",
    "--val-data",
    "val",
)
HALVING = """import caffe
class Halving(caffe.Layer):
    def setup(self, bottom, top): pass
    def reshape(self, bottom, top): top[0].reshape(*bottom[0].shape)
    def forward(self, bottom, top): top[0].data[...] = bottom[0].data / 2
"""
BATCH_NORM = 'layer { name: "bn" type: "BatchNorm" bottom: "pool1" top: "pool1" }'


def test_every_public_solver_is_accepted(shared):
    solvers = [read_solver(path) for path in (shared / "corpus/solvers").iterdir()]
    for solver in solvers:
        check_settings(solver)
    assert len({solver.definition.type for solver in solvers}) == 6


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lr_policy": '"step"', "gamma": 0.1}, 'solver.prototxt:5: lr_policy "step" needs stepsize'),
        ({"lr_policy": '"step"', "stepsize": 20}, 'lr_policy "step" needs gamma'),
        ({"lr_policy": '"steps"'}, 'did you mean "step"'),
        ({"lr_policy": None}, "lr_policy is missing"),
        ({"type": '"adam"'}, 'did you mean "Adam"'),
        ({"type": '"AdaGrad"'}, "AdaGrad takes no momentum"),
        ({"base_rl": 1}, 'no field "base_rl"'),
        ({"test_iter": 2}, "test_interval must be at least 1"),
        ({"train_net": '"net.prototxt"'}, "exactly one of"),
        ({"net": '"vgg_e.prototxt"'}, "gen-prototxt --config E"),
    ],
)
def test_faulty_solvers(train, changes, message):
    write_solver(**changes)
    assert message in train(code=1).err


def test_the_first_line_states_the_precision(train):
    write_solver(extra='#@ gpu_precision: "bf16"', max_iter=1)
    assert train().err.startswith("Training in fp32 on cpu\n")
    assert "tf32 cannot be had on cpu" in train("--precision", "tf32", code=1).err


def test_bf16_learns_with_fp32_weights(train):
    write_solver(test_iter=5, test_interval=50)
    assert "Iteration 50, epoch 7.5, validation: loss 0.0" in train("--precision", "bf16").err
    assert np.any(weights_in("run_iter_50.caffemodel").view(np.uint32) & 0xFFFF)


def test_a_missing_net_or_database_gives_the_command_that_makes_it(cli, free_disk):
    free_disk(10**9)  # too little for the run, but the missing data comes first
    assert "make it with: gen-prototxt --config E" in cli("train-from-prototxt", "vgg_e.prototxt", code=1).err
    cli("gen-prototxt", "--config", "E")
    error = cli("train-from-prototxt", "vgg_e.prototxt", code=1).err
    assert re.search(r'vgg_e.prototxt:\d+: layer "data" \(Data\): database "data/train_lmdb" not found', error)
    assert "caffe-repro make-lmdb IMAGES data/train_lmdb" in error


def test_which_solver_a_net_gets(cli):
    cli("gen-prototxt", "--config", "B", *SLIM)
    run = ("train-from-prototxt", "vgg_b.prototxt", "--max-iter", 1, "--force")
    assert "Solver: vgg_b_solver.prototxt" in cli(*run).err
    assert "Solver: solver.prototxt\nNet: vgg_b.prototxt" in cli(*run, "--solver", "solver.prototxt").err
    Path("vgg_b_solver.prototxt").unlink()
    assert "Solver: the paper's recipe" in cli(*run).err
    assert "it has no solver" in cli("train-from-prototxt", "net.prototxt", code=1).err
    assert "deploy net" in cli("train-from-prototxt", "vgg_b_deploy.prototxt", code=1).err


def test_paths_resolve_beside_the_file_that_names_them(cli, monkeypatch):
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    cli("train-from-prototxt", "../solver.prototxt", "--max-iter", 1)
    assert Path("run_iter_1.caffemodel").exists()


def test_init_from_a_copies_seven_layers(cli):
    cli("gen-prototxt", "--config", "all", *SLIM)
    cli("train-from-prototxt", "vgg_a.prototxt", "--max-iter", 1)
    log = cli("train-from-prototxt", "vgg_d.prototxt", "--max-iter", 0, "--init-from-a", "vgg_a_iter_1.caffemodel").err
    a, d = (
        {x.name: x.blobs for x in read_weights(f).layers}
        for f in ("vgg_a_iter_1.caffemodel", "vgg_d_iter_0.caffemodel")
    )
    same = [name for name in a if a[name] and np.array_equal(a[name][0].values, d[name][0].values)]
    assert same == ["conv1_1", "conv2_1", "conv3_1", "conv3_2", "fc6", "fc7", "fc8"]
    assert f": {', '.join(same)}\n" in log
    assert "fillers: conv1_2, conv2_2, conv3_3, conv4_1" in log
    assert [json.loads(Path(f"{p}metrics.jsonl").read_text().split("\n")[0])["run"] for p in ("", "vgg_d_")] == [
        "vgg_a",
        "vgg_d",
    ]


def test_a_split_batch_gives_the_same_update(train):
    write_net(augmented=True)
    write_solver(iter_size=2, clip_gradients=1, max_iter=10)
    train("--out", "whole", "--batch-size", 7)
    assert "runs in 3 pieces" in train("--out", "split", "--batch-size", 7, "--memory-limit", 7e-5).err
    assert relative_error(*(weights_in(f"{run}/run_iter_10.caffemodel") for run in ("split", "whole"))) < 1e-5


def test_batch_norm_is_never_split(train):
    write_net(extra=BATCH_NORM)
    error = train("--memory-limit", 6e-5, code=1).err
    fitting = re.search(r"--batch-size (\d+)", error)[1]
    assert 'layer "bn"' in error
    assert "pieces" not in train("--memory-limit", 6e-5, "--batch-size", fitting).err


def test_class_names_travel_with_the_model(train):
    write_solver(max_iter=1, test_iter=5, test_interval=1)
    train()
    assert load_net("net.prototxt", "run_iter_1.caffemodel").class_names == ("ant", "bee", "cat", "dog")

    others = write_tree(Path("others"), classes=("ant", "bee", "cow", "dog"))
    assert "not among the model's: cow" in train("--val-data", others, "--out", "a", code=1).err
    tune = ("--weights", "run_iter_1.caffemodel", "--train-data", others, "--val-data", others, "--out", "b")
    assert "not among the model's: cow" in train(*tune, code=1).err
    assert "from their fillers: fc\n" in train(*tune, "--fresh", "fc").err
    assert read_weights("b/run_iter_1.caffemodel").class_names[2] == "cow"


def test_a_scale_above_a_shrunken_database_needs_force(cli):
    cli("make-lmdb", "train", "small", "--resize-short", 36)
    cli("gen-prototxt", "--config", "A", *SLIM, "--scale", "36:48")
    run = ("train-from-prototxt", "vgg_a.prototxt", "--train-data", "small", "--max-iter", 1)
    assert "shrunk to a shorter side of 36, and scale 48" in cli(*run, code=1).err
    cli(*run, "--allow-upscaling")


def test_a_run_stuck_at_chance_names_the_cure(cli, train):
    cli("gen-prototxt", "--config", "E", "--init", "gaussian", *SLIM)
    log = cli("train-from-prototxt", "vgg_e.prototxt", "--max-iter", 40).err
    assert log.count("the loss is still ln(4) = 1.386") == 1
    assert "--init glorot" in log
    assert "chance" not in train().err


def test_the_report_and_tensorboard_show_the_run(train):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    Path("net.prototxt").write_text(Path("net.prototxt").read_text().replace('"smooth"', '"<script>"'))
    write_solver(display=10, test_iter=5, test_interval=25)
    train("--out", "run", "--tensorboard")
    page = Path("run/report.html").read_text()
    assert re.findall("<figcaption>([A-Za-z]+)", page) == ["Loss", "Accuracy", "Learning", "Filters"]
    assert "<script" not in page
    assert "http" not in page
    board = EventAccumulator("run/tensorboard").Reload()
    assert [event.step for event in board.Scalars("accuracy/test")] == [0, 25, 50]


def test_a_python_layer_needs_permission(train):
    Path("halving.py").write_text(HALVING)
    options = 'python_param { module: "halving" layer: "Halving" }'
    write_net(extra=f'layer {{ name: "py" type: "Python" bottom: "pool1" top: "half" {options} }}')
    assert "--allow-python" in train(code=1).err
    assert "Saved" in train("--allow-python").err


def test_some_named_classes_cannot_validate_unnamed_labels(train):
    Path("list.txt").write_text("".join(f"train/{name}/000.png {label}\n" for label, name in enumerate(CLASSES)))
    write_solver(test_iter=1, test_interval=1, max_iter=1)
    some = write_tree(Path("some"), classes=CLASSES[1:])
    assert "has a label 3 and no names" in train("--train-data", "list.txt", "--val-data", some, code=1).err
    train("--train-data", "list.txt")


@pytest.mark.parametrize("source", ['"Data" data_param {', '"ImageData" image_data_param { is_color: false'])
def test_a_grey_tree_trains_and_evaluates_a_net_whose_own_data_is_absent(train, cli, source):
    for path in Path("train").rglob("*.png"):
        cv2.imwrite(str(path), cv2.imread(str(path), cv2.IMREAD_GRAYSCALE))
    net = Path("net.prototxt").read_text()
    data = f'layer {{ name: "data" top: "data" top: "label" type: {source} source: "absent" batch_size: 4 }} }}'
    Path("net.prototxt").write_text(data + net[net.index('layer {\n  name: "conv1"') :])
    train("--train-data", "train", "--max-iter", 1)
    assert read_weights("run_iter_1.caffemodel").layers[1].blobs[0].values.shape == (3, 1, 3, 3)
    assert '"images": 40' in cli("evaluate", "net.prototxt", "run_iter_1.caffemodel", "--data", "train", "--json").out


@pytest.mark.parametrize(("top", "is_warned"), [("pool1", True), ("normal", False)])
def test_a_net_that_caffe_trains_wrongly_is_pointed_out(train, top, is_warned):
    relu = 'layer { name: "relu" type: "ReLU" bottom: "pool1" top: "pool1" }'
    write_net(extra=relu + BATCH_NORM.replace('top: "pool1"', f'top: "{top}"'))
    assert ("ours is the true one: relu by bn" in train("--max-iter", 1).err) == is_warned
