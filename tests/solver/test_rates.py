from pathlib import Path

from caffe_repro.proto import schema
from caffe_repro.solver.metrics import read_metrics
from caffe_repro.solver.rates import Schedule
from caffe_repro.solver.snapshot_files import SnapshotFiles
from tests.support.training import write_solver


def rates_after(accuracies, samples=1000):
    """One test per epoch; None once training has ended."""
    schedule = Schedule(schema.SolverParameter(base_lr=1, gamma=0.5, plateau={"patience_epochs": 2, "min_gain": 0.01}))
    rates = []
    for epoch, accuracy in enumerate(accuracies, start=1):
        schedule.plateau.observe(accuracy, epoch, chance=0.1, samples=samples)
        rates.append(None if schedule.plateau.state.finished else schedule.advance(epoch))
    return rates


def test_three_drops_and_then_the_end():
    assert rates_after([0.5] * 9) == [1, 1, 0.5, 0.5, 0.25, 0.25, 0.125, 0.125, None]


def test_only_a_real_gain_renews_the_patience():
    assert rates_after([0.5, 0.5, 0.52, 0.525, 0.529]) == [1, 1, 1, 1, 0.5]


def test_nothing_drops_until_chance_is_clearly_beaten():
    assert rates_after([0.1, 0.12] * 10) == [1] * 20
    assert rates_after([0.12] * 3, samples=50_000) == [1, 1, 0.5]


def test_patience_is_in_epochs_of_the_actual_data(train):
    """40 records in batches of 8 make 5 iterations an epoch, and this data is learnt at once."""
    write_solver(extra="#@ plateau { patience_epochs: 2 } test_each_epoch: true", gamma=0.1, max_iter=999, display=1)
    train("--batch-size", 8)
    records = read_metrics(Path("metrics.jsonl"))
    rates = [record["lr"] for record in records if record["kind"] == "train"]
    drops = [index for index in range(1, len(rates)) if rates[index] < rates[index - 1]]
    assert [later - drops[0] for later in (*drops, len(rates))] == [0, 10, 20, 30]
    assert [record["iteration"] for record in records if record["kind"] == "test"] == list(range(0, len(rates) + 1, 5))
    assert list(SnapshotFiles("run").existing()) == [len(rates)]

    train("--resume", "--batch-size", 8)
    assert list(SnapshotFiles("run").existing()) == [len(rates)]
