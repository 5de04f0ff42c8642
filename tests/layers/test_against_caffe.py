"""Random options and random small graphs, forward and backward, against real Caffe.

For a longer run: LAYER_DRAWS=100 pytest tests/layers/test_against_caffe.py
"""

import os

import numpy as np
import pytest

from caffe_repro.layers.registry import LAYER_TYPES
from tests.support.layer_cases import CASES, CHECKED_OTHERWISE, one_layer, small_graph
from tests.support.parity import in_caffe, report

RECORDED_DRAWS = 4
LIVE_DRAWS = int(os.environ.get("LAYER_DRAWS", "8"))
GRAPHS_PER_DRAW = 15


def sketches(seeds):
    graphs = range(seeds.start * GRAPHS_PER_DRAW, seeds.stop * GRAPHS_PER_DRAW)
    return [*(one_layer(name, seed) for name in CASES for seed in seeds), *map(small_graph, graphs)]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_recorded_draws(from_caffe, monkeypatch, device):
    monkeypatch.setattr("torch.backends.cudnn.allow_tf32", False)
    drawn = sketches(range(RECORDED_DRAWS))
    results = from_caffe("layers", lambda caffe: in_caffe(drawn, caffe))
    if problems := report(drawn, results, device):
        pytest.fail(problems, pytrace=False)
    assert {layer["type"] for sketch in drawn if not sketch.refusal for layer in sketch.layers} >= CASES.keys()


def test_further_draws(caffe):
    drawn = sketches(range(RECORDED_DRAWS, RECORDED_DRAWS + LIVE_DRAWS))
    if problems := report(drawn, in_caffe(drawn, caffe)):
        pytest.fail(problems, pytrace=False)
    assert sum(bool(sketch.refusal) for sketch in drawn) < len(drawn) / 10


def test_a_wrong_gradient_is_noticed(from_caffe, monkeypatch):
    drawn = [one_layer("MVN", seed) for seed in range(RECORDED_DRAWS)]
    results = from_caffe("mvn", lambda caffe: in_caffe(drawn, caffe))
    monkeypatch.setattr("caffe_repro.layers.normalization.with_gradient_of", lambda value, surrogate: value)
    assert "diff of blob 0" in report(drawn, results)


def test_every_stock_type_has_a_case(from_caffe):
    ours = {name for name, known in LAYER_TYPES.items() if known.__module__.rpartition(".")[0] == "caffe_repro.layers"}
    assert ours == CASES.keys() | CHECKED_OTHERWISE.keys()
    listed = from_caffe("layer_types", lambda caffe: caffe.script("out['names'] = list(caffe.layer_type_list())"))
    assert ours == {*np.asarray(listed["names"]).tolist(), "Clip", "Swish"}  # those two came after 1.0.0
