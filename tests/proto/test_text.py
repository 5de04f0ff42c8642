from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from caffe_repro import CaffeReproError
from caffe_repro.net.reading import read_plan
from caffe_repro.proto.prototxt import parse_net, parse_solver, read_net, read_solver

NET = """name: "tiny"  # a comment
layer { name: "data" type: "Input" top: "data" input_param { shape { dim: [1, 3, 8, 8] } } }
layer {
  name: "conv1"
  type: "Convolution"
  bottom: "data"
  top: "conv1"
  convolution_param {
    num_output: 4
    kernel_size: 3
  }
}
"""


@pytest.mark.parametrize(
    "saved",
    [
        NET.encode("utf-8-sig"),
        NET.encode("utf-16"),
        b"\xfe\xff" + NET.encode("utf-16-be"),
        NET.replace("\n", "\r\n").encode(),
        NET.replace("\n", "\r").encode(),
        NET.replace("a comment", "网络").encode("gbk"),
        NET.replace("a comment", "réseau").encode("latin-1"),
    ],
)
def test_a_file_as_people_save_it_is_the_clean_file(saved):
    Path("net.prototxt").write_bytes(saved)
    assert read_net("net.prototxt").definition == parse_net(NET).definition


def test_a_latin_1_file_name_is_found():
    Path("caf\udce9.prototxt").touch()
    Path("solver.prototxt").write_bytes(b'net: "caf\xe9.prototxt"')
    solver = read_solver("solver.prototxt")
    assert solver.origin.find(solver.definition.net, "net") == Path("caf\udce9.prototxt")


@pytest.mark.parametrize(
    ("old", "new", "line", "parts"),
    [
        ("num_output", "num_ouput", 9, ['no field "num_ouput"', 'did you mean "num_output"']),
        ('"Convolution"', '"Convolutoin"', 5, ['unknown layer type "Convolutoin"', 'did you mean "Convolution"']),
        ('"Convolution"', "\u201cConvolution\u201d", 5, ["curly quote"]),
        ('bottom: "data"', 'bottom: "dta"', 6, ['bottom "dta"', 'did you mean "data"']),
        ("num_output: 4", "num_output: 4.5", 9, ["4.5"]),
        ("kernel_size: 3", "num_output: 3", 10, ["multiple"]),
        ("kernel_size: 3", "kernel_size: 21", 10, ["21x21 kernel", "1x3x8x8"]),
        ("kernel_size: 3", "#@ kernel_sise: 3", 10, ['no field "kernel_sise"']),
    ],
)
def test_errors_carry_file_line_and_layer(old, new, line, parts):
    Path("net.prototxt").write_text(NET.replace(old, new))
    with pytest.raises(CaffeReproError) as raised:
        read_plan("net.prototxt")
    assert str(raised.value).startswith(f'net.prototxt:{line}: layer "conv1"')
    assert all(part in str(raised.value) for part in parts)


def test_a_net_is_not_a_solver():
    with pytest.raises(CaffeReproError, match="is a net, but a solver is expected"):
        parse_solver(NET)
    with pytest.raises(CaffeReproError, match="is a solver, but a net is expected"):
        parse_net("base_lr: 1 max_iter: 2")


SPACE = st.sampled_from([" ", "\t", "\n", "\n\n", " # layer { name: 'x\n", "\n# }\n"])
NAME = st.text("ab #{}[]<>:@'", max_size=6)


@st.composite
def laid_out_layers(draw):
    """Any layout that protobuf accepts, with the line of each layer and of each of its tops."""
    text, expected = "", []

    def add(*tokens):
        nonlocal text
        text += draw(SPACE)
        line = text.count("\n") + 1
        text += tokens[0] + "".join(draw(SPACE) + token for token in tokens[1:])
        return line

    for _ in range(draw(st.integers(1, 4))):
        opening, closing = draw(st.sampled_from(["{}", "<>"]))
        line = add("layer", *draw(st.sampled_from([[], [":"]])), opening)
        add("name", ":", *(f'"{part}"' for part in draw(st.lists(NAME, min_size=1, max_size=2))))
        tops = [
            add("top", ":", f'"{name}"', *draw(st.sampled_from([[], [","], [";"]])))
            for name in draw(st.lists(NAME, max_size=2))
        ]
        add(
            "input_param",
            "{",
            "shape",
            ":",
            "[",
            "{",
            "dim",
            ":",
            "[",
            "1",
            ",",
            "-2",
            "]",
            "}",
            ",",
            "{",
            "}",
            "]",
            "}",
        )
        tops.append(add("top", ":", "'last'"))
        add(closing)
        expected.append((line, tops))
    return text, expected


@given(laid_out_layers())
def test_positions_in_any_layout(case):
    text, expected = case
    net = parse_net(text)
    found = [
        (origin.location.line, [origin.at("top", index).location.line for index in range(len(layer.top))])
        for layer, origin in zip(net.definition.layer, net.layer_origins, strict=True)
    ]
    assert found == expected


@given(
    st.lists(st.tuples(st.sampled_from(["", "#@", "  #@ ", "\t#@\t", "#", "# @", "##@", "# #@"]), st.integers(0, 9)))
)
def test_extension_lines_are_fields_and_other_comments_are_not(lines):
    solver = parse_solver("\n".join(f"{mark}stepvalue: {value}  #@ stepvalue: 99" for mark, value in lines))
    assert solver.definition.stepvalue == [value for mark, value in lines if mark.strip() in ("", "#@")]


@pytest.mark.filterwarnings("ignore:.*invalid escape sequence")
@given(st.integers(0, len(NET)), st.integers(0, 12), st.text('{}[]<>":#@\\ \n-.,0x\0é', max_size=4))
def test_any_damage_gives_a_net_or_one_clear_error(start, length, inserted):
    try:
        outcome = read_plan(parse_net(NET[:start] + inserted + NET[start + length :], "net.prototxt")).graph.origin.path
    except CaffeReproError as error:
        outcome = error
    assert "net.prototxt" in str(outcome)
