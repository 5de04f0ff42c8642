import json
from pathlib import Path

import pytest

from tests.support.training import write_data, write_net, write_solver


@pytest.fixture
def inspect(cli):
    return lambda *arguments: json.loads(cli("inspect", *arguments, "--json").out)


def test_the_released_vgg_16(inspect, shared):
    found, expected = inspect(shared / "corpus/nets/vgg16.prototxt"), shared / "corpus/nets/vgg16.expected.json"
    assert {key: found[key] for key in ("blobs", "params", "param_count")} == json.loads(expected.read_text())
    fields = {layer["name"]: layer["receptive_field"] for layer in found["layers"]}
    assert [fields[name] for name in ("conv1_2", "conv5_3", "pool5", "fc6")] == [
        [5, 5],
        [196, 196],
        [212, 212],
        [404, 404],
    ]


def test_every_kind_of_file(inspect, cli):
    write_net()
    write_solver(max_iter=2, snapshot_format="HDF5")
    assert "val_lmdb" in inspect("net.prototxt")["note"]
    write_data()
    cli("train-from-prototxt", "solver.prototxt")
    cli("mean", "train_lmdb", "mean.binaryproto")
    assert inspect("net.prototxt", "--phase", "train")["blobs"]["data"] == [6, 3, 16, 16]
    assert inspect("run_iter_2.caffemodel.h5")["param_count"] == inspect("net.prototxt")["param_count"] == 280
    assert inspect("run_iter_2.solverstate.h5")["iter"] == 2
    assert inspect("mean.binaryproto")["shape"] == [1, 3, 16, 16]
    assert inspect("train_lmdb")["class_names"] == ["ant", "bee", "cat", "dog"]
    Path("net.prototxt").unlink()
    assert inspect("solver.prototxt")["settings"]["max_iter"] == 2


def test_names_stay_text(cli):
    name = "<img src=x onerror=alert(1)>|[bold]\\033"
    Path("net.prototxt").write_text(
        f'name: "{name}" layer {{ name: "{name}" type: "Input" top: "x" input_param {{ shape {{}} }} }}'
    )
    assert "|[bold]\ufffd" in cli("inspect", "net.prototxt", "--html", "net.html").out
    assert "<img" not in Path("net.html").read_text()
    assert "&lt;img" in Path("net.html").read_text()
    assert r"\<img src=x onerror=alert(1)\>\|\[bold\]" in cli("inspect", "net.prototxt", "--markdown").out


def test_totals_open_a_page_and_close_text(cli):
    cli("gen-prototxt", "--config", "A")
    text = cli("inspect", "vgg_a_deploy.prototxt", "--html", "net.html").out
    page = Path("net.html").read_text()
    assert text.index("132,863,336") > text.index("fc8")
    assert page.index("132,863,336") < page.index("conv1_1")


def test_a_solvers_settings_are_spelt_as_in_prototxt(cli):
    cli("gen-prototxt", "--config", "A")
    rows = [" ".join(line.split()) for line in cli("inspect", "vgg_a_solver.prototxt").out.splitlines()]
    plateau = "plateau { patience_epochs: 5 min_gain: 0.001 max_drops: 3 }"
    assert {"test_iter 1000", "test_initialization false", plateau} <= set(rows)
