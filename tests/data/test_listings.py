"""Folder trees, list files and the ILSVRC archives."""

import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from caffe_repro import CaffeReproError
from caffe_repro.data.list_file import parse_list
from caffe_repro.data.opening import open_records
from caffe_repro.data.records import LabelMap
from tests.support.ilsvrc import jpeg, write_archives
from tests.support.images import write_tree


def listing(records):
    return [(records.name(index), records.label(index)) for index in range(len(records))]


def test_a_tree_is_sorted_and_leaves_out_system_files():
    root = write_tree(Path("tree"), per_class=2, classes=("b", "a"))
    for junk in ("a/.DS_Store", "a/._000.png", "b/Thumbs.db", "__MACOSX/a.png", ".git/x.png"):
        (root / junk).parent.mkdir(exist_ok=True)
        (root / junk).touch()
    assert listing(open_records(root)) == [("a/000.png", 0), ("a/001.png", 0), ("b/000.png", 1), ("b/001.png", 1)]


def test_splits_are_not_taken_for_classes():
    with pytest.raises(CaffeReproError, match="are splits, not classes"):
        open_records(write_tree(Path("data"), classes=("train", "val")))


def test_folders_map_to_labels_by_name():
    records = open_records(write_tree(Path("tree"), per_class=1, classes=("n00000003", "n00000001")))
    to_class = LabelMap(records, 3, ["n00000001 ant", "n00000002 bee", "n00000003 cat"])
    assert [to_class(index, records.label(index)) for index in range(2)] == [0, 2]


NAMES = st.text("ab é猫,;.-0", min_size=1, max_size=8).map(lambda name: f"x{name}.jpg")


@given(
    st.lists(st.tuples(NAMES, st.integers(-1, 2000)), min_size=1, max_size=5),
    st.sampled_from(["{} {}", "{}\t{}", "{},{}", "{}, {}", "{};{}", "  {}   {} ", '"{}","{}"', "{},{},,", "{} {}.0"]),
    st.sampled_from(["", "filename label\n", "path,class\n", "\n\n"]),
    st.sampled_from(["\n", "\n\n", "\n,,\n"]),
)
def test_a_list_as_people_save_it(entries, form, header, line_end):
    text = header + "".join(form.format(*entry) + line_end for entry in entries)
    assert [entry[:2] for entry in parse_list(text, Path("list.txt"))] == entries


@given(st.text('a.jpg 019,\t"\n-', max_size=30))
def test_any_text_gives_one_entry_per_line_or_an_error(text):
    try:
        entries = parse_list(text, Path("list.txt"))
    except CaffeReproError:
        return
    lines = [line for line in text.split("\n") if line.strip(" \t,") not in ("", '""')]
    assert len(lines) - 1 <= len(entries) <= len(lines)


@pytest.fixture
def ilsvrc():
    write_archives()


def test_the_ilsvrc_archives_get_caffes_labels(cli, ilsvrc):
    for split in ("train", "val"):
        cli("make-lmdb", f"ILSVRC2012_img_{split}.tar", split, "--no-shuffle")
    train, val = open_records("train"), open_records("val")
    assert train.class_names == val.class_names == ("n01000000", "n05000000", "n09000000")
    assert listing(train)[1:3] == [
        ("00000001_n01000000/n01000000_2.JPEG", 0),
        ("00000002_n05000000/n05000000_1.JPEG", 1),
    ]
    assert [label for _, label in listing(val)] == [2, 0, 1, 2]
    assert jpeg(21) in train.record(2)
    assert jpeg(4) in val.record(3)


def test_the_validation_archive_needs_the_devkit(cli, ilsvrc):
    Path("ILSVRC2012_devkit_t12.tar.gz").rename("elsewhere.tar.gz")
    assert "--devkit" in cli("make-lmdb", "ILSVRC2012_img_val.tar", "val", code=1).err
    cli("make-lmdb", "ILSVRC2012_img_val.tar", "val", "--devkit", "elsewhere.tar.gz")


@pytest.mark.parametrize("size", [5000, 10752])
def test_a_cut_archive_is_refused_even_between_members(cli, ilsvrc, size):
    os.truncate("ILSVRC2012_img_train.tar", size)
    assert "cut short" in cli("make-lmdb", "ILSVRC2012_img_train.tar", "train", code=1).err
