from pathlib import Path

import numpy as np
import pytest

from caffe_repro.net.reading import read_plan
from caffe_repro.net.recognition import vgg_config_of
from caffe_repro.proto.prototxt import read_net, read_solver
from caffe_repro.vgg.configs import file_stem
from tests.support.images import write_tree

CHECKED_IN = Path(__file__).parents[2] / "prototxt"
PARAMS = {
    "A": 132_863_336,
    "A-LRN": 132_863_336,
    "B": 133_047_848,
    "C": 133_638_952,
    "D": 138_357_544,
    "E": 143_667_240,
}


def test_the_checked_in_files_are_current(cli):
    cli("gen-prototxt", "--config", "all", "--out", "fresh")
    fresh, kept = ({path.name: path.read_text() for path in folder.iterdir()} for folder in (Path("fresh"), CHECKED_IN))
    assert len(fresh) == 18
    assert fresh == kept, "run: gen-prototxt --config all --out prototxt --force"


@pytest.mark.parametrize(("config", "count"), PARAMS.items())
def test_parameter_counts(config, count):
    stem = CHECKED_IN / file_stem(config)
    plans = [
        read_plan(f"{stem}.prototxt", "TRAIN"),
        read_plan(f"{stem}.prototxt"),
        read_plan(f"{stem}_deploy.prototxt"),
    ]
    assert [(plan.param_count, vgg_config_of(plan.graph)) for plan in plans] == [(count, config)] * 3


def test_real_caffe_loads_all_18_files(cli, caffe):
    cli("gen-prototxt", "--config", "all")
    write_tree(Path("images"), per_class=1, size=(256, 260))
    for split in ("train", "val"):
        cli("make-lmdb", "images", f"data/{split}_lmdb")
    counts = caffe.script(f"""
        count = lambda net: sum(blob.count for blobs in net.params.values() for blob in blobs)
        for stem in {[file_stem(config) for config in PARAMS]}:
            solver = caffe.get_solver(stem + "_solver.prototxt")
            out[stem] = [count(solver.net), count(solver.test_nets[0])]
            del solver
            out[stem].append(count(caffe.Net(stem + "_deploy.prototxt", caffe.TEST)))
    """)
    assert {stem: found.tolist() for stem, found in counts.items()} == {
        file_stem(c): [n] * 3 for c, n in PARAMS.items()
    }


def test_real_caffe_trains_a_generated_net_from_our_database(cli, caffe):
    write_tree(Path("images"), size=(40, 50), suffix=".jpg")
    for split in ("train", "val"):
        cli("make-lmdb", "images", f"data/{split}_lmdb")
    cli(
        "gen-prototxt",
        "--config",
        "A",
        "--width",
        0.125,
        "--crop",
        32,
        "--classes",
        4,
        "--init",
        "glorot",
        "--batch-size",
        8,
    )
    losses = caffe.script("""
        caffe.set_random_seed(1)
        solver = caffe.get_solver("vgg_a_solver.prototxt")
        out["losses"] = [solver.step(1) or float(solver.net.blobs["loss"].data) for _ in range(150)]
        solver.net.save("theirs.caffemodel")
    """)["losses"]
    assert np.mean(losses[-20:]) < 0.5 * np.log(4)
    result = cli("evaluate", "vgg_a_deploy.prototxt", "theirs.caffemodel", "--data", "images", "--json")
    assert '"top1_wrong": 0' in result.out


@pytest.mark.parametrize(("config", "official"), [("d", "vgg16"), ("e", "vgg19")])
def test_names_and_shapes_are_the_released_models(shared, config, official):
    ours, theirs = (
        read_plan(CHECKED_IN / f"vgg_{config}_deploy.prototxt"),
        read_plan(shared / f"corpus/nets/{official}.prototxt"),
    )
    described = [
        [(node.name, node.type, [(top.name, plan.shapes[top]) for top in node.tops]) for node in plan.graph.nodes[1:]]
        for plan in (ours, theirs)
    ]
    assert described[0] == described[1]


def test_only_glorot_nets_get_the_guard():
    for config in PARAMS:
        stem = CHECKED_IN / file_stem(config)
        fillers = {str(param.spec.filler) for param in read_plan(f"{stem}.prototxt").params if param.position == 0}
        is_a = config.startswith("A")
        assert fillers == {'type: "gaussian"\nstd: 0.01\n' if is_a else 'type: "xavier"\nvariance_norm: AVERAGE\n'}
        assert read_solver(f"{stem}_solver.prototxt").definition.HasField("clip_gradients") != is_a


def test_options_reach_the_files(cli):
    path = 'my "data"\\ é\n} layer {'
    cli(
        "gen-prototxt",
        "--config",
        "c",
        "--classes",
        3,
        "--crop",
        64,
        "--width",
        0.5,
        "--scale",
        "70:90",
        "--train-data",
        path,
    )
    train, test = read_net("vgg_c.prototxt").definition.layer[:2]
    plan = read_plan("vgg_c.prototxt")
    assert train.data_param.source == path
    assert (train.transform_param.short_side, train.transform_param.max_short_side) == (70, 90)
    assert test.transform_param.short_side == 80
    assert [plan.params[index].shape for index in (0, -6, -2)] == [(32, 3, 3, 3), (2048, 256 * 4), (3, 2048)]


def test_an_edited_file_is_kept_unless_forced(cli):
    cli("gen-prototxt", "--config", "A")
    cli("gen-prototxt", "--config", "A")
    Path("vgg_a_solver.prototxt").write_text("mine")
    assert "--force" in cli("gen-prototxt", "--config", "all", code=1).err
    assert (Path("vgg_a_solver.prototxt").read_text(), len(list(Path().iterdir()))) == ("mine", 3)
    cli("gen-prototxt", "--config", "A", "--force")
    assert Path("vgg_a_solver.prototxt").read_text() != "mine"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["F"], 'unknown config "F"'),
        (["A", "--scale", 200], "smaller than the crop"),
        (["A", "--crop", 8], "five poolings"),
    ],
)
def test_impossible_options(cli, arguments, message):
    assert message in cli("gen-prototxt", "--config", *arguments, code=1).err
