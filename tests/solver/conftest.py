import pytest

from tests.support.training import write_data, write_net, write_solver


@pytest.fixture(autouse=True)
def _clean_setup(_in_a_scratch_folder):
    write_data()
    write_net()
    write_solver()


@pytest.fixture
def train(cli):
    return lambda *arguments, code=0: cli("train-from-prototxt", "solver.prototxt", *arguments, code=code)
