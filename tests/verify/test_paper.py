import json
from pathlib import Path

import pytest

from caffe_repro.vgg.nets import deploy_net_text
from caffe_repro.vgg.variant import Variant


def test_the_six_nets_and_the_stacks(cli):
    result = json.loads(cli("verify", "paper", "--json", "--html", "paper.html").out)
    assert [(net["config"], net["weight_layers"], net["multiply_accumulates"]) for net in result["nets"]] == [
        ("A", 11, 7_609_090_048),
        ("A-LRN", 11, 7_609_090_048),
        ("B", 13, 11_308_466_176),
        ("C", 16, 11_770_888_192),
        ("D", 16, 15_470_264_320),
        ("E", 19, 19_632_062_464),
    ]
    stacks = [(stack["receptive_field"], stack["weights"]) for stack in result["stacks"]]
    assert stacks == [(3, 36_864), (5, 73_728), (5, 102_400), (7, 110_592), (7, 200_704)]
    for text in (Path("paper.html").read_text(), cli("verify", "paper", "--markdown").out, cli("verify", "paper").out):
        assert all(figure in text for figure in ("143,667,240", "110,592", "100,000", "0.01", "--init-from-a"))


def test_training_files_and_the_released_files_pass(cli, shared):
    cli("gen-prototxt", "--config", "C")
    files = ("vgg_c.prototxt", *(shared / f"corpus/nets/vgg{depth}.prototxt" for depth in (16, 19)))
    assert [net["config"] for net in json.loads(cli("verify", "paper", *files, "--json").out)["nets"]] == list("CDE")


@pytest.mark.parametrize(
    ("layer", "old", "new"),
    [
        ("conv1_1", "num_output: 64", "num_output: 65"),
        ("conv4_2", "num_output: 512", "num_output: 511"),
        ("conv3_3", "pad: 1", "pad: 2 dilation: 2"),
        ("pool2", "MAX", "AVE"),
        ("fc7", "4096", "4000"),
        ("conv5_3", '"conv5_2"', '"conv5_1"'),
    ],
)
def test_one_wrong_layer_is_named(cli, layer, old, new):
    before, name, after = deploy_net_text(Variant("D")).partition(f'name: "{layer}"')
    Path("net.prototxt").write_text(before + name + after.replace(old, new, 1))
    result = cli("verify", "paper", "net.prototxt", "--json", code=1)
    assert f'layer "{layer}"' in result.err
    assert sum("layer " in problem for problem in json.loads(result.out)["problems"]) == 1


def test_an_imported_nets_mean_layer_is_not_a_layer_of_the_table(cli):
    text = deploy_net_text(Variant("D"), subtracts_mean=True)
    Path("net.prototxt").write_text(text)
    (net,) = json.loads(cli("verify", "paper", "net.prototxt", "--json").out)["nets"]
    assert (net["config"], net["weight_layers"], net["param_count"]) == ("D", 16, 138_357_544)
    Path("net.prototxt").write_text(text.replace("lr_mult: 0", "lr_mult: 1"))
    assert 'layer "centered"' in cli("verify", "paper", "net.prototxt", code=1).err
