"""Runs the manual: each page's commands and Python examples, in order, on stand-ins for the files that they name.

When a page names a new file, add it to `_write_stand_ins`. When it names a new program, add it to `NOT_RUN`.
"""

import importlib
import re
import shlex
import shutil
import sys
from contextlib import chdir
from pathlib import Path

import pytest
import safetensors.torch
import torch
import typer

import caffe_repro
from caffe_repro.cli import app
from caffe_repro.data.conversion import Conversion, make_lmdb
from caffe_repro.data.opening import open_image_files
from caffe_repro.layers.registry import LAYER_TYPES
from caffe_repro.vgg.generate import write_files
from caffe_repro.vgg.variant import Variant
from tests.support.ilsvrc import write_archives
from tests.support.images import write_tree
from tests.support.small_nets import layer_text
from tests.support.training import write_solver

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
OURS = ("caffe-repro", "gen-prototxt", "train-from-prototxt")

# Whatever starts with none of these is run.
NOT_RUN = (
    "torchrun",  # across machines; our command in it is parsed
    *("make", "pip", "pytest", "python"),  # installing, this suite, the benchmarks and real Caffe's side
    *("export", "eval", "for", "do", "done"),  # the shell's own words
    "self.conv1",  # an excerpt of an exported module
)

WIDTH, ITERATIONS = 1 / 32, 2
BATCH = torch.ones(2, 3, 8, 8)

# A command is parsed as it is written, and then run with these changes. Of a repeated option, the last counts.
APPENDED = {
    "gen-prototxt": f"--width {WIDTH} --batch-size 2 --force",
    "train-from-prototxt": f"--max-iter {ITERATIONS}",
    "reproduce": f"--width {WIDTH} --crop 32 --batch-size 2 --max-iter {ITERATIONS} --fine-tune-iter 1 --nets A",
    "demo": f"--max-iter {ITERATIONS}",
}
REPLACED = {
    r" --?gpus? \S+| --device cuda\S*": "",
    r"--against \S+": "--against torchvision",  # the one side that needs no Caffe
    r"(--config all.*) --width \S+": r"\1",  # these are checked against the paper, and not trained
}


def steps(page):
    """Each Python example and each simple command, with its language."""
    for language, block in re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
        if language == "python":
            yield language, block
            continue
        for line in re.split(r"\n| && | \| |; ", re.sub(r"(^|\s)#.*|\\\n", " ", block, flags=re.MULTILINE)):
            if command := re.sub(r"^(\w+=\S* )+| \d?>.*", "", " ".join(line.split())):  # less variables and redirection
                yield language, command


def arguments_in(command):
    """Those that `caffe-repro` would take for our part of the command, if it has one."""
    words = shlex.split(command)
    return next((words[place + (word == OURS[0]) :] for place, word in enumerate(words) if word in OURS), [])


def parsed(arguments):
    command = typer.main.get_command(app.main_app())
    while arguments[0] in getattr(command, "commands", ()):
        command, arguments = command.commands[arguments[0]], arguments[1:]
    assert not hasattr(command, "commands"), f"no such command: {arguments[0]}"
    return command.make_context("command", list(arguments)).params


def shrunk(arguments, last_iterations):
    line = f"{shlex.join(arguments)} {APPENDED.get(arguments[0], '')}"
    snapshots = {rf"_iter_{last}\.": f"_iter_{ITERATIONS}." for last in last_iterations}
    for pattern, replacement in (REPLACED | snapshots).items():
        line = re.sub(pattern, replacement, line)
    return shlex.split(line)


def _write_stand_ins():
    for split in ("train", "val"):
        tree = write_tree(Path("photos", split), per_class=1, size=(40, 50), classes="abcdefghij", suffix=".jpg")
        for database in (f"data/{split}_lmdb", f"{split}_lmdb"):
            make_lmdb(open_image_files(tree), Path(database), Conversion())
    write_archives()
    shutil.copy("photos/val/a/000.jpg", "cat.jpg")
    Path("train.txt").write_text("train/a/000.jpg 0\ntrain/b/000.jpg 1\n")

    write_files([Variant("A", width=WIDTH), Variant("D", classes=10, width=WIDTH, batch_size=2)], Path())
    shutil.copy("vgg_d.prototxt", "train_val.prototxt")
    shutil.copy("vgg_a_deploy.prototxt", "net.prototxt")
    write_solver(net='"train_val.prototxt"', max_iter=ITERATIONS, snapshot_prefix='"tuned"')
    Path("deploy.prototxt").write_text(
        layer_text("Input", f"input_param {{ shape {{ dim: {list(BATCH.shape)} }} }}", "", "data")
        + layer_text("InnerProduct", "inner_product_param { num_output: 3 }", "data", "scores")
        + layer_text("Softmax", "", "scores", "prob")
    )
    for net, names in {"vgg_a": "vgg_a net", "vgg_d": "vgg_d run_iter_1000", "deploy": "model weights"}.items():
        for name in names.split():
            caffe_repro.load_net(f"{net}.prototxt").save(f"{name}.caffemodel")

    # What the hub has under timm/vgg16.tv_in1k.
    layers = [*(f"features.{number}" for number in range(13)), "pre_logits.fc1", "pre_logits.fc2", "head.fc"]
    names = [f"{layer}.{blob}" for layer in layers for blob in ("weight", "bias")]
    tensors = dict(zip(names, caffe_repro.load_net("vgg_d.prototxt").param_list, strict=True))
    Path("hub").mkdir()
    Path("hub/config.json").write_text("{}")
    safetensors.torch.save_file(tensors, "hub/model.safetensors")


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("manual")):
        _write_stand_ins()
        return Path.cwd()


@pytest.fixture
def _a_readers_folder(stand_ins, monkeypatch):
    shutil.copytree(stand_ins, Path.cwd(), dirs_exist_ok=True)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda _, name: f"hub/{name}")
    monkeypatch.syspath_prepend(Path("model").absolute())
    known_types = set(LAYER_TYPES)
    yield
    sys.modules.pop("model", None)
    for name in LAYER_TYPES.keys() - known_types:
        del LAYER_TYPES[name]


def follow(page, cli):
    variables = {"caffe_repro": caffe_repro, "batch": BATCH.numpy(), "images": BATCH}
    last_iterations = set()
    for language, text in steps(page):
        arguments = arguments_in(text) if language == "sh" else []
        options = parsed(arguments) if arguments else {}
        if Path(text.split()[0]).name in NOT_RUN:
            continue
        if language == "python":
            importlib.invalidate_caches()  # an earlier step may have written a module
            exec(compile(text, page.name, "exec"), variables)
            continue
        assert text.split()[0] in OURS, f"neither ours nor in NOT_RUN: {text}"
        if arguments[0] == "make-lmdb":  # a stand-in may have the name
            shutil.rmtree(options["out"], ignore_errors=True)
        cli(*shrunk(arguments, last_iterations))
        last_iterations.add(options.get("max_iter"))


@pytest.mark.usefixtures("_a_readers_folder")
@pytest.mark.parametrize("page", [page for page in PAGES if any(steps(page))], ids=lambda page: page.name)
def test_every_step_of_the_page_succeeds(page, cli):
    follow(page, cli)


@pytest.mark.usefixtures("_a_readers_folder")
@pytest.mark.parametrize(
    ("commands", "problem"),
    [
        ("gen-prototxt --config B && caffe-repro inspect vgg_c.prototxt", "not found"),
        ("train-from-prototxt vgg_d.prototxt --max-iter 8\ncaffe-repro inspect vgg_d_iter_9.caffemodel", "iter_9"),
        ("torchrun --no-python train-from-prototxt vgg_d.prototxt --epochs 2", "--epochs"),
        ("caffe train", "neither ours nor in NOT_RUN"),
    ],
)
def test_a_wrong_page_fails(cli, commands, problem):
    Path("page.md").write_text(f"```sh\n{commands}\n```\n")
    with pytest.raises(Exception, match=problem):
        follow(Path("page.md"), cli)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
