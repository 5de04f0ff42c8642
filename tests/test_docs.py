"""The manual's commands, examples and links."""

import re
import shlex
from pathlib import Path

import pytest
import typer

from caffe_repro import load_net
from caffe_repro.cli import app

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(page):
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        words = shlex.split(re.split(r" \d?> ", line)[0], comments=True)
        if words[:1] in (["caffe-repro"], ["gen-prototxt"], ["train-from-prototxt"]):
            yield words[words[0] == "caffe-repro" :]


@pytest.mark.parametrize("words", [words for page in PAGES for words in commands(page)], ids=" ".join)
def test_every_command_parses(words):
    command = typer.main.get_command(app.main_app())
    while hasattr(command, "commands"):
        command, words = command.commands[words[0]], words[1:]
    assert command.make_context("command", words).args == []


def test_the_python_example_runs(cli):
    cli("gen-prototxt", "--config", "D", "--width", 0.02)
    load_net("vgg_d.prototxt").save("vgg_d.caffemodel")
    exec(blocks(ROOT / "docs/evaluation.md", "python")[0], {})
    assert Path("copy.caffemodel").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
