from pathlib import Path

from caffe_repro.errors import counted
from tests.support.images import write_tree


def test_only_one_is_singular():
    assert [counted(count, "class") for count in (0, 1, 1000)] == ["0 classes", "1 class", "1,000 classes"]
    assert [counted(2, noun) for noun in ("batch", "weight layer", "axis")] == [
        "2 batches",
        "2 weight layers",
        "2 axes",
    ]


def test_a_database_of_one_image(cli):
    write_tree(Path("tree"), per_class=1, classes=["ant"])
    assert "Wrote 1 record in 1 class to db" in cli("make-lmdb", "tree", "db").err
