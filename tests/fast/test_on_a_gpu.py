"""Whole runs on a GPU: `pytest -m gpu`."""

from pathlib import Path

import pytest
import torch

from caffe_repro.fast.world import World
from caffe_repro.solver.assembly import open_solver
from caffe_repro.solver.job import TrainOptions, read_job
from tests.support.oracle import relative_error
from tests.support.training import weights_in, write_data, write_net, write_solver

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _clean_setup(_in_a_scratch_folder):
    write_data()
    write_net(augmented=True)


@pytest.mark.parametrize("kind", ["SGD", "Adam"])
def test_fp32_training_and_resuming_give_the_cpus_weights(cli, kind):
    write_solver(
        type=f'"{kind}"', delta=1e-4, iter_size=2, clip_gradients=1, snapshot=25, test_iter=5, test_interval=10
    )
    train = ("train-from-prototxt", "solver.prototxt", "--device")
    cli(*train, "cpu", "--out", "cpu")
    cli(*train, "cuda", "--out", "gpu", "--max-iter", 25)
    cli(*train, "cuda", "--out", "gpu", "--resume")
    assert relative_error(*(weights_in(f"{run}/run_iter_50.caffemodel") for run in ("gpu", "cpu"))) < 1e-4


def test_a_generated_net_trains_in_bf16_and_its_steps_do_not_wait_for_the_device(cli):
    data = ("--train-data", "train_lmdb", "--val-data", "val_lmdb")
    cli("gen-prototxt", "--config", "D", "--classes", 4, "--crop", 32, "--width", 0.25, "--batch-size", 16, *data)
    with open_solver(
        read_job(Path("vgg_d.prototxt"), TrainOptions(max_iter=9)), World(torch.device("cuda", 0))
    ) as solver:
        assert solver.training.net.precision == "bf16"
        solver.step(2)
        torch.cuda.set_sync_debug_mode("error")
        try:
            loss, _ = solver.training.run(1)
            solver.updater.apply(0.01, 2)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()
