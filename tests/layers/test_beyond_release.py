"""What Caffe 1.0.0 on a CPU cannot show: master's additions, GPU-only layers, chance, and its own bugs."""

import math

import numpy as np
import pytest
import torch

from tests.support.small_nets import inputs_text, layer_text, normal, seeded_net


def run(type_name, options, x, phase="TEST"):
    x = torch.tensor(x, dtype=torch.float32, requires_grad=True)
    y = seeded_net(inputs_text(x=x.shape) + layer_text(type_name, options), phase)(x)["y"]
    y.sum().backward()
    return y.detach().numpy(), x.grad.numpy()


@pytest.mark.parametrize("beta", [1, 2.5, 0])
def test_swish(beta):
    x = normal(3, 4)
    y, gradient = run("Swish", f"swish_param {{ beta: {beta} }}", x)
    sigmoid = 1 / (1 + np.exp(-beta * x))
    np.testing.assert_allclose(y, x * sigmoid, atol=1e-6)
    np.testing.assert_allclose(gradient, beta * y + sigmoid * (1 - beta * y), atol=1e-6)


def test_clip_passes_the_gradient_at_its_bounds():
    y, gradient = run("Clip", "clip_param { min: -1 max: 2 }", [-3, -1, 0, 2, 5])
    assert y.tolist() == [-1, -1, 0, 2, 2]
    assert gradient.tolist() == [0, 1, 1, 1, 0]


@pytest.mark.parametrize(
    ("option", "expected"),
    [("", [1, 3, 4]), ("round_mode: FLOOR", [1, 3]), ("ceil_mode: false", [1, 3]), ("ceil_mode: true", [1, 3, 4])],
)
def test_rounding_of_pooled_sizes(option, expected):
    y, _ = run("Pooling", f"pooling_param {{ kernel_h: 1 kernel_w: 2 stride: 2 {option} }}", [[[[0, 1, 2, 3, 4]]]])
    assert y.ravel().tolist() == expected


STOCHASTIC = "pooling_param { pool: STOCHASTIC kernel_h: 1 kernel_w: 3 stride: 3 }"


def test_stochastic_pooling_in_test():
    y, gradient = run("Pooling", STOCHASTIC, [[[[1, 2, 5, 0, 0, 0, 4]]]])
    np.testing.assert_allclose(y.ravel(), [30 / 8, 0, 4])
    assert np.isfinite(gradient).all()


def test_stochastic_pooling_picks_in_proportion():
    torch.manual_seed(0)
    y, gradient = run("Pooling", STOCHASTIC, np.tile([1, 0, 3], (4000, 1, 1, 1)), "TRAIN")
    assert set(y.ravel()) == {1, 3}
    assert (y == 3).mean() == pytest.approx(0.75, abs=0.03)
    np.testing.assert_array_equal(gradient.reshape(-1, 3), y.reshape(-1, 1) == [1, 0, 3])


def test_dropout_in_train():
    torch.manual_seed(0)
    y, gradient = run("Dropout", "dropout_param { dropout_ratio: 0.75 }", np.ones(4000), "TRAIN")
    assert set(y) == {0, 4}
    assert y.mean() == pytest.approx(1, abs=0.1)
    np.testing.assert_array_equal(gradient, y)


def test_power_has_a_gradient_where_caffe_divides_by_zero():
    assert run("Power", "power_param { power: 3 }", [0, 2])[1].tolist() == [0, 12]


def scored(type_name, options, scores, labels):
    scores = torch.tensor(scores, dtype=torch.float32, requires_grad=True)
    text = inputs_text(x=scores.shape, labels=(len(labels),)) + layer_text(type_name, options, "x labels")
    return seeded_net(text)(x=scores, labels=labels)["y"], scores


def test_accuracy_follows_master():
    assert scored("Accuracy", "", [[1, 1], [1, 1]], [0, 1])[0] == 0
    assert scored("Accuracy", "accuracy_param { top_k: 2 }", [[1, 1, 0]], [1])[0] == 1
    assert scored("Accuracy", "accuracy_param { ignore_label: 0 }", [[2, 1]], [0])[0] == 0


@pytest.mark.parametrize(
    ("type_name", "scores", "cap", "gradient"),
    [
        ("SoftmaxWithLoss", [0, 500], 87.3365, [-1, 1]),
        ("MultinomialLogisticLoss", [0, 1], -math.log(1e-20), [-1e20, 0]),
    ],
)
def test_a_capped_loss_keeps_its_gradient(type_name, scores, cap, gradient):
    loss, x = scored(type_name, "", [scores], [0])
    loss.backward()
    assert loss.item() == pytest.approx(cap, rel=1e-5)
    assert x.grad[0].tolist() == pytest.approx(gradient)


def test_batch_norm_switches_with_train_and_eval():
    net = seeded_net(inputs_text(x=(8, 2)) + layer_text("BatchNorm"))
    net.assign({index: np.zeros(param.shape, np.float32) for index, param in enumerate(net.plan.params)})
    x = normal(8, 2)
    np.testing.assert_allclose(net(x)["y"], x / math.sqrt(1e-5), rtol=1e-5)  # as Caffe's untrained layer does
    np.testing.assert_allclose(net.train()(x)["y"], (x - x.mean(0)) / x.std(0), atol=1e-4)
    np.testing.assert_allclose(net.eval()(x)["y"], (x - x.mean(0)) / x.std(0, ddof=1), atol=1e-4)


def test_recurrent_state_restarts_for_another_batch_size():
    text = inputs_text(x=(2, 1, 3), go=(2, 1)) + layer_text("LSTM", "recurrent_param { num_output: 2 }", "x go")
    net, inputs = seeded_net(text), {"x": normal(5, 4, 3), "go": np.ones((5, 4))}
    with torch.inference_mode():
        net(x=normal(2, 1, 3), go=np.ones((2, 1)))
        first = net(**inputs)["y"]
    torch.testing.assert_close(first, seeded_net(text)(**inputs)["y"])
    second = net(**inputs)["y"]
    second.sum().backward()
    assert not torch.allclose(first, second)
