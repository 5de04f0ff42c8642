import json
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

from caffe_repro.cli import commands
from tests.support.images import write_tree

COMMANDS = [module.name.replace("_", "-") for module in pkgutil.iter_modules(commands.__path__)]


@pytest.mark.parametrize("command", [*COMMANDS, "verify paper", "verify layers"])
def test_help_has_an_example(cli, command):
    assert "Example: " in cli(*command.split(), "--help").out


def test_the_quick_commands_never_import_torch():
    write_tree(Path("images"))
    quick = [
        "--help",
        "gen-prototxt --config all",
        "make-lmdb images data/val_lmdb",
        "mean data/val_lmdb mean.binaryproto",
        "inspect vgg_e.prototxt --html net.html",
        "inspect data/val_lmdb",
        "verify paper",
    ]
    program = f"""
import sys
from caffe_repro.cli import app
for command in {quick}:
    assert not app.main_app()(command.split(), standalone_mode=False)
    assert command.split()[0] not in ("--help", "gen-prototxt") or "numpy" not in sys.modules
    assert "torch" not in sys.modules, command
"""
    assert subprocess.run([sys.executable, "-c", program], stdout=subprocess.DEVNULL).returncode == 0


def test_the_console_scripts_print_one_error_and_no_traceback():
    scripts = Path(sys.executable).parent
    subprocess.run([scripts / "gen-prototxt", "--config", "A"], check=True)
    Path("vgg_a.prototxt").write_text(Path("vgg_a.prototxt").read_text().replace('"ReLU"', '"Relu"'))
    for command in ([scripts / "caffe-repro", "inspect"], [scripts / "train-from-prototxt"]):
        done = subprocess.run([*command, "vgg_a.prototxt"], capture_output=True, text=True)
        assert (done.returncode, done.stdout, done.stderr.count("error: ")) == (1, "", 1)
        assert done.stderr.endswith('hint: did you mean "ReLU"?\n')


def test_the_demo_learns_and_reports(cli):
    result = cli("demo", "--max-iter", 200)
    assert float(result.out.partition("digits: ")[2].partition("%")[0]) > 80
    assert "held-out digits" in Path("demo/report.html").read_text()
    assert json.loads(cli("inspect", "demo/val_lmdb", "--json").out)["records"] == 360


def test_the_demo_leaves_a_users_folder_alone(cli):
    Path("demo/train_lmdb").mkdir(parents=True)
    assert "holds other files" in cli("demo", code=1).err
    assert Path("demo/train_lmdb").exists()


@pytest.mark.parametrize(
    "command",
    [
        "mean absent taken",
        "classify absent absent absent --score-map taken",
        "reproduce --train-data absent --val-data absent --out study --html taken",
    ],
)
def test_an_unwritable_output_is_refused_before_the_work(cli, command):
    Path("taken").mkdir()
    assert "taken: cannot write" in cli(*command.split(), code=1).err
