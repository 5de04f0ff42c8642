import pytest

from caffe_repro.reports.charts import line_chart


@pytest.mark.parametrize(
    ("value", "logarithmic", "labels"), [(0.01, True, ["0.001", "0.01", "0.1"]), (0, False, ["0", "1"])]
)
def test_a_constant_gets_an_axis_around_it(value, logarithmic, labels):
    figure = line_chart("Rate", {"training": [(0, value), (9, value)]}, "iteration", logarithmic)
    assert [label for _, label in figure.values["y_ticks"]] == labels
