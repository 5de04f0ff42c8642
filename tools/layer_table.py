"""Rewrites the table of layer types in docs/layers.md. Run it from the checkout: python -m tools.layer_table"""

import re
from pathlib import Path

from caffe_repro.export.support import export_targets
from caffe_repro.layers.registry import LAYER_TYPES
from tests.support.layer_cases import CASES, CHECKED_OTHERWISE

DOCS = Path(__file__).parent.parent / "docs"
MANUAL = DOCS / "layers.md"

_TABLE = re.compile(r"^\| Type \| From .*?\n\n", re.DOTALL | re.MULTILINE)
_FORK_ROW = re.compile(r"^\| `(\w+)`[^|]*\| ([^|]+) \| [^|]+ \| ([^|]+) \|$", re.MULTILINE)
_LIMITS = {
    "Data": "LMDB, folders and lists; not LevelDB",
    "Python": "with `--allow-python`",
    "WindowData": "shapes only; reading is refused",
}
_WITHOUT_GRADIENTS = {"Accuracy", "ArgMax", "DummyData", "Threshold"}


def _stock_check(name: str) -> str:
    if name in CASES:
        return "Caffe" if name in _WITHOUT_GRADIENTS else "Caffe, with gradients"
    return CHECKED_OTHERWISE[name][0]


def table() -> str:
    forks: dict[str, list[tuple[str, str]]] = {}
    for name, fork, check in _FORK_ROW.findall((DOCS / "forks.md").read_text(encoding="utf-8")):
        forks.setdefault(name, []).append((fork, check))
    rows = ["| Type | From | Supported | Checked against | Exports to |", "|---|---|---|---|---|"]
    built_in = [name for name, known in LAYER_TYPES.items() if known.__module__.startswith("caffe_repro.")]
    for name in sorted(built_in, key=lambda name: (name in forks, name.lower())):
        facts = forks.get(name) or [("Caffe", _stock_check(name))]
        origin, check = (", ".join(dict.fromkeys(column)) for column in zip(*facts, strict=True))
        exports = ", ".join(export_targets(name)) or "-"
        rows.append(f"| `{name}` | {origin} | {_LIMITS.get(name, 'yes')} | {check} | {exports} |")
    return "\n".join(rows) + "\n\n"


def current_manual() -> str:
    return _TABLE.sub(lambda _: table(), MANUAL.read_text(encoding="utf-8"), count=1)


if __name__ == "__main__":
    MANUAL.write_text(current_manual(), encoding="utf-8")
