import copy
import io
import math

import numpy as np
import pytest
import torch

from caffe_repro import CaffeReproError, load_net
from caffe_repro.proto.prototxt import parse_net
from caffe_repro.vgg.nets import deploy_net_text, train_net_text
from caffe_repro.vgg.variant import Variant

SLIM = Variant("A-LRN", classes=7, crop=40, width=0.125, init="glorot")


@pytest.fixture
def net():
    torch.manual_seed(0)
    load_net(parse_net(train_net_text(SLIM))).save("slim.caffemodel")
    return load_net(parse_net(deploy_net_text(SLIM)), "slim.caffemodel")


@pytest.fixture
def images():
    return 60 * torch.randn(3, 3, 40, 40, generator=torch.Generator().manual_seed(1))


def test_inputs_by_name_or_position_and_any_batch_size(net, images):
    assert isinstance(net, torch.nn.Module)
    assert net(data=images)["prob"].shape == (3, 7)
    assert torch.allclose(net(images[:1])["prob"], net(data=images)["prob"][:1], atol=1e-6)
    assert torch.equal(net(images.numpy()[:, ::-1])["prob"], net(images.flip(1).double())["prob"])


def test_blobs_show_in_place_results_and_ceil_pooling(net, images):
    blobs = net.blobs(data=images)
    assert blobs["conv1_1"].min() == 0
    assert [blobs[f"pool{block}"].shape[-1] for block in range(1, 6)] == [20, 10, 5, 3, 2]
    assert all(blob.is_contiguous() for blob in blobs.values())


def test_train_and_eval_switch_dropout(net, images):
    assert not net.training
    assert torch.equal(net(images)["prob"], net(images)["prob"])
    assert not torch.equal(net.train()(images)["prob"], net(images)["prob"])
    assert torch.equal(net.eval()(images)["prob"], net(images)["prob"])


def test_it_copies_and_pickles_like_any_module(net, images):
    expected, saved = net(images)["prob"], io.BytesIO()
    torch.save(net, saved)
    twins = [copy.deepcopy(net), torch.load(io.BytesIO(saved.getvalue()), weights_only=False)]
    twins.append(load_net(parse_net(deploy_net_text(SLIM))))
    twins[-1].load_state_dict(net.state_dict())
    net.train()
    assert all(torch.equal(twin(images)["prob"], expected) for twin in twins)
    assert next(iter(net.state_dict())) == "layers.conv1_1.weight"


def test_wrong_inputs(net, images):
    with pytest.raises(CaffeReproError, match="inputs are data 10x3x40x40, but it was given image"):
        net(image=images)
    with pytest.raises(CaffeReproError, match=r'layer "fc6".*needs a weight of shape 512x576'):
        net(torch.zeros(1, 3, 80, 80))
    with pytest.raises(CaffeReproError, match='layer "conv1_1"'):
        net(images.permute(0, 2, 3, 1))


@pytest.mark.parametrize("init", ["gaussian", "glorot"])
def test_the_generated_fillers(init):
    weight, bias = load_net(parse_net(train_net_text(Variant("A", width=0.25, crop=32, init=init)))).params["conv4_1"]
    spread = 0.01 if init == "gaussian" else math.sqrt(2 / (9 * 64 + 9 * 128))
    assert np.isclose(weight.detach().std(), spread, rtol=0.02)
    assert not bias.any()


def test_frozen_layers_need_no_gradient():
    net = load_net(parse_net(train_net_text(Variant("A", width=0.1, crop=32, train_convolutions=False))), phase="TRAIN")
    assert [name for name, blobs in net.params.items() if blobs[0].requires_grad] == ["fc6", "fc7", "fc8"]
