"""What OpenCV lacks, or does otherwise than the fork, against plain loops and closed forms."""

import numpy as np
import pytest
import torch
import torchvision

from tests.support.oracle import relative_error
from tests.support.small_nets import inputs_text, layer_text, normal, seeded_net


def one_layer(type_name, options, phase="TEST", tops="y", **inputs):
    shapes = {name: array.shape for name, array in inputs.items()}
    net = seeded_net(inputs_text(**shapes) + layer_text(type_name, options, " ".join(inputs), tops), phase)
    blobs = [param.detach().numpy().copy() for param in net.param_list]
    return net, blobs, net(**inputs)


def test_permute_puts_unlisted_axes_last():
    x = normal(2, 3, 4, 5)
    out = one_layer("Permute", "permute_param { order: 2 order: 0 }", x=x)[2]
    np.testing.assert_array_equal(out["y"], x.transpose(2, 0, 1, 3))


def test_normalize_defaults_to_one_norm_and_one_scale():
    x = normal(2, 3, 4)
    _, [scale], out = one_layer("Normalize", "norm_param { eps: 3 }", x=x)
    assert scale.shape == ()
    assert relative_error(out["y"], np.stack([scale * sample / np.sqrt((sample**2).sum() + 3) for sample in x])) < 1e-6


def test_prior_sizes_are_cut_to_whole_pixels():
    options = "prior_box_param { min_size: 35.84 max_size: 76.8 aspect_ratio: 4 aspect_ratio: 0.25 img_size: 100 }"
    _, _, out = one_layer("PriorBox", options, x=normal(1, 1, 1, 1), image=normal(1, 1, 9, 9))
    corners, variances = out["y"].numpy().reshape(2, -1, 4)
    side = (35 * 76) ** 0.5
    np.testing.assert_allclose(
        100 * (corners[:, 2:] - corners[:, :2]), [[35, 35], [side, side], [70, 17.5], [17.5, 70]], 1e-6
    )
    assert (variances == np.float32(0.1)).all()


@pytest.mark.parametrize("gate", [(2, 3), (2, 3, 1, 1)])
def test_axpy_scales_its_second_bottom(gate):
    a, x, shortcut = normal(*gate), normal(2, 3, 2, 3, seed=1), normal(2, 3, 2, 3, seed=2)
    _, _, out = one_layer("Axpy", "", a=a, x=x, shortcut=shortcut)
    assert relative_error(out["y"], a.reshape(2, 3, 1, 1) * x + shortcut) < 1e-6


@pytest.mark.parametrize(
    ("type_name", "options", "dilation"),
    [("DepthwiseConvolution", "num_output: 3 group: 3", 1), ("ConvolutionDepthwise", "dilation: 2", 2)],
)
def test_depthwise(type_name, options, dilation):
    x = normal(2, 3, 7, 6)
    _, [weight, bias], out = one_layer(type_name, f"convolution_param {{ kernel_size: 2 stride: 2 {options} }}", x=x)
    expected = np.zeros((2, 3, (6 - dilation) // 2 + 1, (5 - dilation) // 2 + 1))
    for n, c, h, w in np.ndindex(expected.shape):
        expected[n, c, h, w] = bias[c] + (x[n, c, 2 * h :: dilation, 2 * w :: dilation][:2, :2] * weight[c, 0]).sum()
    assert relative_error(out["y"], expected) < 1e-6


@pytest.mark.parametrize(
    ("options", "crop", "sides"),
    [
        ("shrink_factor: 3", np.s_[:], (3, 4)),
        ("shrink_factor: 2 zoom_factor: 3 pad_beg: -1", np.s_[1:], (10, 13)),
        ("height: 1 width: 5 pad_end: -2", np.s_[:-2], (1, 5)),
    ],
)
def test_interp(options, crop, sides):
    x = normal(1, 1, 8, 11)
    expected = x[0, 0, crop, crop]
    for side in sides[::-1]:  # each pass resamples the rows and transposes
        places = np.linspace(0, expected.shape[1] - 1, side)
        expected = np.array([np.interp(places, range(len(row)), row) for row in expected]).T
    assert relative_error(one_layer("Interp", f"interp_param {{ {options} }}", x=x)[2]["y"][0, 0], expected) < 1e-5


@pytest.mark.parametrize(
    ("options", "sides"),
    [
        ("", (6, 4)),
        ("pad_out_h: true", (5, 4)),
        ("scale_h: 3 scale_w: 2", (9, 4)),
        ("upsample_h: 4 upsample_w: 5", (4, 5)),
    ],
)
def test_upsample_and_its_gradient(options, sides):
    x = torch.tensor(normal(2, 2, 3, 2), requires_grad=True)
    mask = np.random.RandomState(0).randint(20, size=x.shape)  # with repeats, as overlapping windows give
    top = one_layer("Upsample", f"upsample_param {{ {options} }}", x=x, mask=mask)[2]["y"]
    top_diff = normal(2, 2, *sides, seed=1)
    top.backward(torch.from_numpy(top_diff))
    expected, gradient = np.zeros_like(top_diff), np.zeros(x.shape, np.float32)
    for n, c, h, w in np.ndindex(mask.shape):
        place = (n, c, *divmod(mask[n, c, h, w], sides[1]))
        expected[place], gradient[n, c, h, w] = x[n, c, h, w].item(), top_diff[place]
    np.testing.assert_array_equal(top.detach(), expected)
    np.testing.assert_array_equal(x.grad, gradient)


def test_roi_pooling_and_its_gradient_match_torchvision():
    x = torch.tensor(normal(2, 3, 38, 50).round(), requires_grad=True)  # rounded, for ties
    draws = np.random.RandomState(0)
    regions = np.column_stack([draws.randint(2, size=60), 8 * draws.randint(-20, 110, size=(60, 4))]).astype(np.float32)
    options = "roi_pooling_param { pooled_h: 7 pooled_w: 6 spatial_scale: 0.0625 }"
    ours = one_layer("ROIPooling", options, x=x, regions=regions)[2]["y"]
    theirs = torchvision.ops.roi_pool(x, torch.from_numpy(regions), (7, 6), 0.0625)
    assert torch.equal(ours, theirs)
    top_diff = torch.from_numpy(normal(*ours.shape))
    assert relative_error(*(torch.autograd.grad(top, x, top_diff)[0] for top in (ours, theirs))) < 1e-6


X = 3 * normal(4, 3, 2, 5) + 1
MEAN, VARIANCE = X.mean((0, 2, 3), keepdims=True), X.var((0, 2, 3), keepdims=True)


def test_segnet_bn_for_inference_only_scales_and_shifts():
    _, [scale, shift], out = one_layer("BN", "bn_param { bn_mode: INFERENCE }", "TRAIN", x=X)
    assert scale.shape == (1, 3, 1, 1)
    assert relative_error(out["y"], X * scale + shift) < 1e-6


def test_segnet_bn_uses_the_batch_by_default_even_in_test():
    _, [scale, shift], out = one_layer("BN", "bn_param { scale_filler { value: 1 } }", tops="y mean variance", x=X)
    assert relative_error(out["y"], (X - MEAN) / np.sqrt(VARIANCE) * scale + shift) < 1e-6
    assert max(relative_error(out["mean"], MEAN), relative_error(out["variance"], VARIANCE)) < 1e-6


@pytest.mark.parametrize(("phase", "frozen"), [("TEST", False), ("TRAIN", True)])
def test_pspnet_bn_with_stored_statistics(phase, frozen):
    net, [slope, bias, mean, variance], out = one_layer("BN", f"bn_param {{ frozen: {frozen} eps: 0.5 }}", phase, x=X)
    assert relative_error(out["y"], (X - mean) / np.sqrt(variance + 0.5) * slope + bias) < 1e-6
    assert [param.lr_mult for param in net.plan.params] == [not frozen, not frozen, 0, 0]


def test_pspnet_bn_averages_the_biased_variance_in_training():
    net, [slope, bias, mean, variance], out = one_layer("BN", "bn_param { momentum: 0.75 }", "TRAIN", x=X)
    assert relative_error(out["y"], (X - MEAN) / np.sqrt(VARIANCE + 1e-5) * slope + bias) < 1e-6
    assert relative_error(net.param_list[2], 0.75 * mean + 0.25 * MEAN) < 1e-6
    assert relative_error(net.param_list[3], 0.75 * variance + 0.25 * VARIANCE) < 1e-6
