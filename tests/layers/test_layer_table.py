from caffe_repro.layers.registry import LAYER_TYPES
from tools import layer_table


def test_the_table_is_current():
    manual = layer_table.MANUAL.read_text(encoding="utf-8")
    assert manual == layer_table.current_manual(), "run: python -m tools.layer_table"
    assert all(f"| `{name}` |" in manual for name in LAYER_TYPES)
