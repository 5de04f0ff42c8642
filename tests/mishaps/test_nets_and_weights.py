import resource
from pathlib import Path

import numpy as np
import psutil
import pytest

from caffe_repro.net.reading import read_plan
from tests.support.processes import start_command
from tests.support.training import weights_in, write_initial_weights, write_net

TRAIN = ("train-from-prototxt", "solver.prototxt")
TEST = ("test", "-model", "net.prototxt", "-weights", "model.caffemodel", "-iterations", 5)
TUNE = (*TRAIN, "--weights", "model.caffemodel")
TWIN = """layer { name: "m" type: "Convolution" bottom: "%s" top: "%s" \
    convolution_param { num_output: 3 kernel_size: 1 } }\n"""


def edit(*changes):
    text = Path("net.prototxt").read_text()
    for old, new in zip(changes[::2], changes[1::2], strict=True):
        assert old in text
        text = text.replace(old, new)
    Path("net.prototxt").write_text(text)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\n"), ("utf-8", "\r\n"), ("utf-16", "\r\n")])
def test_files_saved_on_windows_train_to_the_same_weights(cli, encoding, newline):
    cli(*TRAIN, "--out", "clean")
    for path in (Path("net.prototxt"), Path("solver.prototxt")):
        path.write_text(path.read_text(), encoding, newline=newline)
    cli(*TRAIN)
    assert Path("run_iter_10.caffemodel").read_bytes() == Path("clean/run_iter_10.caffemodel").read_bytes()


@pytest.mark.parametrize(
    ("extra", "changes", "parts"),
    [
        ("", ("scale: 0.02\n", "resize_param { height: 16 }\n"), ["net.prototxt:5", "resize_param", "SSD"]),
        (TWIN % ("pool1", "a") + TWIN % ("a", "b"), (), ['net.prototxt:29: layer "m"', "line 28"]),
        (
            'layer { name: "sum" type: "Eltwise" bottom: "conv1" bottom: "pool1" top: "sum" }',
            (),
            ['net.prototxt:28: layer "sum"', '"conv1" (6x3x14x14)', '"pool1" (6x3x4x4)'],
        ),
        ("", ("kernel_size: 3", "kernel_size: 17"), ['layer "conv1"', "17x17 kernel", "16x16"]),
        ("", ("num_output: 4", "num_output: 4000000000"), ['layer "fc"', "num_output", "GB"]),
    ],
)
def test_faulty_nets(cli, extra, changes, parts):
    write_net(extra=extra)
    edit(*changes)
    error = cli(*TRAIN, code=1).err
    assert [part for part in parts if part not in error] == []


def test_a_kernel_that_overhangs_by_less_than_its_stride_runs_as_in_caffe(cli):
    edit("kernel_size: 3", "kernel_size: 17 stride: 2", "kernel_size: 4 stride: 4", "kernel_size: 1")
    cli(*TRAIN)
    plan = read_plan("net.prototxt")
    assert plan.shapes[plan.graph.blobs["conv1"]] == (4, 3, 1, 1)


def cap_memory():
    cap = psutil.Process().memory_info().vms + 2**30
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))


def test_a_net_beyond_the_memory_cap_is_refused_before_it_is_allocated():
    edit("num_output: 4", "num_output: 30000000")
    process = start_command(*TRAIN, before=cap_memory)
    process.join()
    assert process.exitcode == 1
    assert all(part in Path("log.txt").read_text() for part in ('layer "fc"', "num_output", "5.9 GB"))


def test_layers_without_a_filler_are_named_before_the_first_step(cli):
    edit('weight_filler { type: "xavier" }', "")
    assert "give them a weight_filler: conv1, fc" in cli(*TRAIN).err


def test_a_net_given_as_the_solver(cli):
    assert "is a net, but a solver is expected" in cli("train", "-solver", "net.prototxt", code=1).err


@pytest.mark.parametrize("command", [TEST, TUNE])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "the file is empty"),
        (lambda data: data[:-500], 'layer "fc": the file is cut short'),
        (lambda data: b"<!DOCTYPE html><html>Not found</html>", "web page"),
        (lambda data: b"\n\n<html>Not found</html>", "web page"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "Git LFS pointer"),
        (
            lambda data: data.replace(b"conv1", b"first").replace(b"\x02fc", b"\x02ip"),
            "it has first, ip; the net has conv1, fc",
        ),
    ],
)
def test_faulty_weights(cli, command, damage, message):
    write_initial_weights("model.caffemodel")
    Path("model.caffemodel").write_bytes(damage(Path("model.caffemodel").read_bytes()))
    error = cli(*command, code=1).err
    assert "error: model.caffemodel" in error
    assert message in error


def test_weights_that_lack_a_layer_are_only_good_for_fine_tuning(cli):
    write_initial_weights("model.caffemodel")
    edit('name: "fc"', 'name: "fc_new"')
    assert "no weights for these layers of the net: fc_new" in cli(*TEST, code=1).err
    assert "Starting fresh, from their fillers: fc_new\n" in cli(*TUNE, "--max-iter", 0).err
    assert np.array_equal(weights_in("run_iter_0.caffemodel")[:84], weights_in("model.caffemodel")[:84])


@pytest.mark.parametrize("command", [TEST, TUNE])
def test_weights_of_another_shape(cli, command):
    write_initial_weights("model.caffemodel")
    edit("num_output: 4", "num_output: 5")
    error = cli(*command, code=1).err
    assert """model.caffemodel: layer "fc": its weight is 4x48, but the net's is 5x48""" in error
    assert "new name" in error
