"""Where the adapter protects a script, or does more than pycaffe."""

import sys
from pathlib import Path

import numpy as np
import pytest

import caffe_repro.pycaffe as caffe
from caffe_repro import CaffeReproError
from caffe_repro.pycaffe import layers as L
from caffe_repro.pycaffe.proto import caffe_pb2
from tests.support.oracle import relative_error
from tests.support.training import DROPOUT, weights_in, write_net, write_solver

LAYER_MODULE = """
import caffe
from caffe.proto import caffe_pb2
open("imported", "w").close()

class Phase(caffe.Layer):
    def setup(self, bottom, top):
        top[0].reshape(1)
    def forward(self, bottom, top):
        top[0].data[...] = self.phase == caffe_pb2.TEST and callable(caffe.io.load_image)
"""


def python_net(module, layer):
    Path("my_layers.py").write_text(LAYER_MODULE)
    Path("python.prototxt").write_text(str(L.Python(module=module, layer=layer).to_proto()))
    return caffe.Net("python.prototxt", caffe.TEST)


def deploy_net():
    return caffe.Net("deploy.prototxt", "deploy.caffemodel", caffe.TEST)


def test_a_net_file_alone_runs_no_code(monkeypatch):
    with pytest.raises(CaffeReproError, match='put "import my_layers" in the script'):
        python_net("my_layers", "Phase")
    assert not Path("imported").exists()
    with pytest.raises(CaffeReproError, match=r'"os" has no caffe\.Layer class "getcwd"'):
        python_net("os", "getcwd")
    monkeypatch.setenv("CAFFE_REPRO_PYTHON_LAYERS", "other, my_layers")
    assert python_net("my_layers", "Phase").forward()["Python1"] == 1
    assert "caffe" not in sys.modules


def test_weights_must_match_and_fresh_layers_are_named(caplog):
    with pytest.raises(CaffeReproError, match="none of its layers is in the net"):
        caffe.Net(renamed("conv1", "fc"), "initial.caffemodel", caffe.TEST)
    net = caffe.Net(renamed("fc"), caffe.TEST, weights="initial.caffemodel")
    assert caplog.messages[-1].endswith("which stay as they are: new_fc")
    with pytest.raises(CaffeReproError, match="nothing would be shared"):
        caffe.Net(renamed("conv1", "fc"), caffe.TEST).share_with(deploy_net())
    with pytest.raises(CaffeReproError, match="but the other net's are 4x3x3x3"):
        net.share_with(deploy_net())


def renamed(*layers):
    text = Path("net.prototxt").read_text()
    for name in layers:
        text = text.replace(f'name: "{name}"', f'name: "new_{name}"')
    Path("renamed.prototxt").write_text(text)
    return "renamed.prototxt"


def test_solvers_lock_nothing_and_lose_no_snapshot(caplog):
    first, second = caffe.get_solver("solver.prototxt"), caffe.SGDSolver("solver.prototxt")
    second.net.params["fc"][1].data[...] = 1
    for solver in (first, first, second):
        solver.snapshot()
    assert [path.name for path in Path().glob("run_replaced_*")] == ["run_replaced_1"]
    assert "moved to run_replaced_1" in caplog.text
    assert weights_in("run_iter_0.caffemodel")[-1] == 1
    third = caffe.get_solver("solver.prototxt")
    third.restore("run_replaced_1/run_iter_0.solverstate")
    assert third.net.params["fc"][1].data[-1] == 0


def test_solve_gives_the_commands_result_and_resumes_exactly(cli, capsys):
    write_net(augmented=True)  # no Dropout: its mask depends on the memory layout, which the command changes
    write_solver(max_iter=9, snapshot=4, display=4, test_iter=5, test_interval=4, random_seed=None)
    caffe.get_solver("solver.prototxt").solve()
    assert "] Iteration 8, Testing net (#0)" in capsys.readouterr().err
    whole = weights_in("run_iter_9.caffemodel")
    cli("train", "-solver", "solver.prototxt", "-snapshot", "run_iter_4.solverstate", "-out", "tool")
    assert relative_error(weights_in("tool/run_iter_9.caffemodel"), whole) < 1e-5
    caffe.get_solver("solver.prototxt").solve("run_iter_4.solverstate")
    np.testing.assert_array_equal(weights_in("run_iter_9.caffemodel"), whole)
    assert Path("run_replaced_1/run_iter_9.caffemodel").exists()


def test_an_update_by_hand_is_a_step():
    stepped, by_hand = caffe.get_solver("solver.prototxt"), caffe.get_solver("solver.prototxt")
    for solver in (stepped, by_hand):
        solver.param.base_lr = 0.5
    stepped.step(2)
    for _ in range(2):
        by_hand.net.clear_param_diffs()
        by_hand.net.forward()
        by_hand.net.backward()
        by_hand.apply_update()
    assert (by_hand.iter, by_hand.lr) == (2, 0.5)
    np.testing.assert_array_equal(by_hand.net.params["conv1"][0].data, stepped.net.params["conv1"][0].data)


def test_backward_after_a_solvers_test_is_that_of_its_last_batch():
    write_solver(test_iter=1, test_interval=9, base_lr=0)
    solver = caffe.get_solver("solver.prototxt")
    solver.step(1)
    tested, fresh = solver.test_nets[0], caffe.Net("net.prototxt", caffe.TEST)
    fresh.share_with(tested)
    fresh.forward()
    for net in (tested, fresh):
        net.backward()
    assert fresh.params["conv1"][0].diff.any()
    np.testing.assert_array_equal(tested.params["conv1"][0].diff, fresh.params["conv1"][0].diff)


def test_a_seed_repeats_fillers_augmentation_and_dropout():
    write_net(augmented=True, extra=DROPOUT)
    losses = []
    for seed in (1, 1, 2):
        caffe.set_random_seed(seed)
        losses.append(float(caffe.Net("net.prototxt", caffe_pb2.TRAIN).forward()["loss"]))
    assert losses[0] == losses[1] != losses[2]


def test_ten_crops_are_averaged():
    """Caffe 1.0.0 cannot do this on Python 3."""
    classifier = caffe.Classifier("deploy.prototxt", "deploy.caffemodel", image_dims=(20, 20))
    images = np.random.default_rng(0).random((2, 20, 20, 3), np.float32)
    crops = caffe.io.oversample(images[1:], (16, 16)).transpose(0, 3, 1, 2)
    assert relative_error(classifier.predict(images)[1], deploy_net().forward_all(data=crops)["prob"].mean(0)) < 1e-6


def test_the_transformer_resizes_a_mean_and_leaves_the_callers_image():
    transformer, image = caffe.io.Transformer({"data": (1, 1, 4, 4)}), np.ones((4, 4, 1), np.float32)
    transformer.set_transpose("data", (2, 0, 1))
    transformer.set_mean("data", np.full((9, 9), 0.25))
    ready = transformer.preprocess("data", image)
    assert (ready == 0.75).all()
    np.testing.assert_array_equal(transformer.deprocess("data", ready), image)


def test_a_very_deep_net_can_be_written():
    top = L.Input(shape={"dim": [1]})
    for _ in range(3000):
        top = L.ReLU(top)
    assert top.to_proto().layer[-1].name == "ReLU3000"


def test_a_backward_pass_that_reaches_nothing_says_so(caplog):
    Path("deploy.prototxt").write_text(Path("deploy.prototxt").read_text().replace("force_backward: true", ""))
    assert not deploy_net().backward(prob=np.ones((4, 5)))["data"].any()
    assert "put force_backward: true" in caplog.text


def with_larger_images(net):
    net.blobs["data"].reshape(1, 3, 32, 32)
    return net


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: caffe.Net("deploy.prototxt", "deploy.caffemodel"), "the phase is caffe.TRAIN or caffe.TEST"),
        (lambda: deploy_net().forward(end="con1"), 'did you mean "conv1"'),
        (lambda: deploy_net().forward(blobs=["fc_6"]), 'did you mean "fc6"'),
        (lambda: deploy_net().forward(image=np.zeros(4)), "inputs are data, but it was given image"),
        (lambda: deploy_net().forward(data=np.zeros((1, 3, 16, 16))), "is 4x3x16x16, but it was given 1x3x16x16"),
        (lambda: with_larger_images(deploy_net()).forward(), r'"fc6".*weight must be 8x1280, but it is 8x320'),
        (lambda: with_larger_images(deploy_net()).backward(), "call forward before backward"),
        (lambda: deploy_net().blobs["data"].reshape((1, 3)), "give each size as an integer"),
        (lambda: deploy_net().set_input_arrays([], []), "needs a MemoryData layer"),
        (lambda: caffe.io.load_image("deploy.prototxt"), "deploy.prototxt: the file is damaged, or is not an image"),
        (lambda: caffe.io.oversample(np.zeros((1, 4, 4, 3)), (5, 5)), "does not fit"),
        (lambda: L.Convolution(num_ouput=1).to_proto(), 'did you mean "num_output"'),
        (lambda: L.Convolution(num_output=1.5).to_proto(), "num_output of ConvolutionParameter cannot be 1.5"),
    ],
)
def test_a_mistake_gets_one_clear_error(mistake, message):
    with pytest.raises(CaffeReproError, match=message):
        mistake()


@pytest.mark.gpu
def test_the_gpu_gives_the_cpus_results():
    results = []
    for set_mode in (caffe.set_mode_gpu, caffe.set_mode_cpu):
        set_mode()
        solver = caffe.get_solver("solver.prototxt")
        solver.step(3)
        results.append(solver.net.params["conv1"][0].data)
    assert relative_error(*results) < 1e-4


def test_paths_as_bytes_and_a_reshaped_parameter():
    spec = caffe.NetSpec()
    spec.x = L.Input(shape={"dim": [1, 3]})
    spec.y = L.InnerProduct(spec.x, num_output=2)
    Path("two.prototxt").write_text(str(spec.to_proto()))
    caffe.Net(b"two.prototxt", caffe.TEST).save(b"two.caffemodel")
    net = caffe.Net(b"two.prototxt", b"two.caffemodel", caffe.TEST)
    net.params["y"][0].reshape(1, 3)
    with pytest.raises(CaffeReproError, match="its weight has been reshaped"):
        net.save("pruned.caffemodel")


def test_backward_sees_an_edit_to_a_wide_convolutions_bottom():
    spec = caffe.NetSpec()
    spec.x = L.Input(shape={"dim": [1, 128, 5, 5]})
    spec.y = L.Convolution(spec.x, num_output=128, kernel_size=3, pad=1)
    Path("wide.prototxt").write_text(f"force_backward: true\n{spec.to_proto()}")
    net = caffe.Net("wide.prototxt", caffe.TEST)
    net.forward(x=np.ones((1, 128, 5, 5)))
    net.blobs["x"].data[...] = 3
    net.backward(y=np.ones((1, 128, 5, 5)))
    assert np.allclose(net.params["y"][0].diff[:, :, 1, 1], 3 * 25)
