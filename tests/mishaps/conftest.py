"""Ordinary mistakes and accidents. Each test changes one thing in a clean setup."""

import pytest

from tests.support.training import write_data, write_net, write_solver


@pytest.fixture(autouse=True)
def _clean_setup(_in_a_scratch_folder):
    write_data()
    write_net()
    write_solver(max_iter=10)
