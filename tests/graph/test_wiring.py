import pytest

from caffe_repro import CaffeReproError
from caffe_repro.graph.rewrite import pruned
from caffe_repro.net.reading import read_graph
from caffe_repro.proto.prototxt import parse_net

DATA = 'layer { name: "data" type: "Input" top: "x" }'


def relu(name, bottom, top, rules=""):
    return f'layer {{ name: "{name}" type: "ReLU" bottom: "{bottom}" top: "{top}" {rules} }}'


@pytest.mark.parametrize(
    ("rules", "state", "is_kept"),
    [
        ("include { phase: TRAIN }", {"phase": "TEST"}, False),
        ("include { phase: TRAIN } include { phase: TEST }", {"phase": "TEST"}, True),
        ("exclude { phase: TRAIN }", {"phase": "TRAIN"}, False),
        ("include { min_level: 1 max_level: 2 }", {"level": 2}, True),
        ("include { min_level: 1 max_level: 2 }", {"level": 3}, False),
        ('include { stage: "a" stage: "b" }', {"stages": ["a"]}, False),
        ('include { stage: "a" not_stage: "b" }', {"stages": ["a", "c"]}, True),
        ('include { stage: "a" not_stage: "b" }', {"stages": ["a", "b"]}, False),
        ("phase: TRAIN", {"phase": "TEST"}, True),
    ],
)
def test_rules(rules, state, is_kept):
    assert len(read_graph(parse_net(DATA + relu("r", "x", "y", rules)), **state).nodes) == 1 + is_kept


def test_in_place_layers_make_fresh_values_and_outputs_are_sorted():
    graph = read_graph(parse_net(DATA + relu("first", "x", "x") + relu("z", "x", "z") + relu("b", "x", "b")))
    data, first, z, _ = graph.nodes
    assert first.bottoms == data.tops != first.tops == z.bottoms == (graph.blobs["x"],)
    assert [output.name for output in graph.outputs] == ["b", "z"]
    assert pruned(graph, z.tops).nodes == (data, first, z)


def test_a_top_cannot_be_made_twice():
    with pytest.raises(CaffeReproError, match='top "y" is already made'):
        read_graph(parse_net(DATA + relu("a", "x", "y") + relu("b", "x", "y")))
