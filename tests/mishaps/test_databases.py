import os
import shutil
from pathlib import Path

import cv2
import lmdb
import pytest

from tests.support.images import picture
from tests.support.processes import limit_file_size, start_command
from tests.support.training import write_net, write_solver

TRAIN = ("train-from-prototxt", "solver.prototxt")


@pytest.fixture
def remake(cli):
    def run(source, *options):
        shutil.rmtree("train_lmdb")
        return cli("make-lmdb", source, "train_lmdb", *options).err

    return run


def listed(labels):
    files = sorted(Path("train").rglob("*.png"))
    Path("list.txt").write_text("".join(f"{file} {labels[index // 10]}\n" for index, file in enumerate(files)))
    return "list.txt"


def test_a_crop_larger_than_the_records(cli):
    Path("net.prototxt").write_text(Path("net.prototxt").read_text().replace("scale: 0.02", "crop_size: 24"))
    error = cli(*TRAIN, code=1).err
    assert 'train_lmdb: record "00000000_' in error
    assert 'the image is 3x16x16, but in layer "data" (Data) crop_size is 24' in error


def test_a_missing_database(cli):
    shutil.rmtree("train_lmdb")
    error = cli(*TRAIN, code=1).err
    assert f'net.prototxt:9: layer "data" (Data): database "train_lmdb" not found; tried {Path.cwd()}' in error


@pytest.mark.parametrize("command", [TRAIN, ("mean", "train_lmdb", "mean.binaryproto")])
def test_an_empty_database(cli, command):
    shutil.rmtree("train_lmdb")
    lmdb.open("train_lmdb").close()
    assert "train_lmdb: this database has no records" in cli(*command, code=1).err


def test_no_backend_and_a_read_only_database_change_nothing(cli):
    cli(*TRAIN, "--out", "clean")
    Path("net.prototxt").write_text(Path("net.prototxt").read_text().replace("backend: LMDB", ""))
    files = {path: path.stat().st_mtime_ns for path in Path("train_lmdb").iterdir()}
    for path in (*files, Path("train_lmdb")):
        path.chmod(0o555)
    cli(*TRAIN)
    Path("train_lmdb").chmod(0o755)
    assert {path: path.stat().st_mtime_ns for path in Path("train_lmdb").iterdir()} == files
    assert cli("inspect", "run_iter_10.caffemodel", "--json") == cli(
        "inspect", "clean/run_iter_10.caffemodel", "--json"
    )


def test_an_existing_output_is_kept(cli):
    before = Path("train_lmdb/data.mdb").read_bytes()
    assert "train_lmdb: already exists" in cli("make-lmdb", "val", "train_lmdb", code=1).err
    assert Path("train_lmdb/data.mdb").read_bytes() == before


def test_an_output_that_cannot_be_made(cli):
    assert "net.prototxt/db: cannot write: " in cli("make-lmdb", "val", "net.prototxt/db", code=1).err
    if os.geteuid():  # root may write anywhere
        Path("locked").mkdir(0o555)
        assert "locked/db: cannot write: Permission denied" in cli("make-lmdb", "val", "locked/db", code=1).err


def test_a_full_disk_leaves_no_database_and_the_retry_works(cli):
    Path("list.txt").write_text("train/ant/000.png 0\n" * 400)
    process = start_command("make-lmdb", "list.txt", "db", "--raw", before=limit_file_size)
    process.join()
    assert process.exitcode == 1
    assert "error: db: cannot write" in Path("log.txt").read_text()
    assert list(Path().glob("*db*partial")) + list(Path().glob("db")) == []
    cli("make-lmdb", "list.txt", "db", "--raw")


@pytest.mark.parametrize("storage", [(), ("--raw",)])
def test_one_record_of_another_size(cli, remake, storage):
    cv2.imwrite("train/cat/001.png", picture(2, 0, 16, 20))
    assert "cat/001.png is 3x16x20" in remake("train", *storage)
    for command in (TRAIN, ("mean", "train_lmdb", "mean.binaryproto")):
        error = cli(*command, code=1).err
        assert all(part in error for part in ("train_lmdb: record", "_cat/001.png", "3x16x20", "3x16x16"))


@pytest.mark.parametrize(("labels", "wrong"), [((0, 1, 2, 999), 999), ((1, 2, 3, 4), 4)])
def test_labels_outside_the_classes(cli, remake, labels, wrong):
    remake(listed(labels))
    error = cli(*TRAIN, code=1).err
    assert "train_lmdb: record" in error
    assert f"label {wrong} is outside the net's classes, 0 to 3" in error
    assert ("seem to start at 1" in error) == (wrong == 4)


def test_records_sorted_by_class(cli, remake):
    assert "sorted by class" not in cli(*TRAIN, "--out", "clean").err
    assert "sorted by class" in remake(listed(range(4)), "--no-shuffle")
    assert "train_lmdb is sorted by class" in cli(*TRAIN).err


@pytest.mark.parametrize(
    ("batches", "message"), [(4, "4 are left out"), (7, "8 are counted twice"), (5, "Iteration 0")]
)
def test_tests_that_do_not_cover_each_record_once(cli, batches, message):
    write_net()
    write_solver(test_iter=batches, test_interval=10, max_iter=1)
    log = cli(*TRAIN).err
    assert message in log
    assert ("warning" in log) == (batches != 5)
