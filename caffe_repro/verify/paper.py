"""Nets against the paper's Tables 1 and 2, and its comparison of small and large filters."""

from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import zip_longest
from pathlib import Path

from caffe_repro.errors import CaffeReproError, counted
from caffe_repro.graph.ir import Node
from caffe_repro.layers.convolution import Convolution
from caffe_repro.layers.pooling import Pooling
from caffe_repro.layers.sources import Source
from caffe_repro.net.plan import Plan, PlannedLayer
from caffe_repro.net.reading import read_plan
from caffe_repro.net.summary import LayerSummary, summarize
from caffe_repro.proto.prototxt import parse_net
from caffe_repro.proto.schema import enum_name, format_shape
from caffe_repro.verify.mean_layer import mean_layer
from caffe_repro.vgg import paper
from caffe_repro.vgg.configs import CONFIGS, file_stem
from caffe_repro.vgg.nets import deploy_net_text
from caffe_repro.vgg.variant import Variant

_STACKS = ((1, 3), (2, 3), (1, 5), (3, 3), (1, 7))  # layers and kernel size
STACK_CHANNELS = 64


@dataclass(frozen=True)
class NetCheck:
    source: str
    config: str  # the column of Table 1 that it is nearest to
    weight_layers: int
    param_count: int
    table_2_millions: int
    multiply_accumulates: int
    layers: list[LayerSummary]
    problems: list[str]


@dataclass(frozen=True)
class StackCheck:
    layers: int
    kernel: int
    receptive_field: int
    weights: int  # at STACK_CHANNELS, without biases
    weights_in_c_squared: int
    paper_in_c_squared: int | None


@dataclass(frozen=True)
class PaperCheck:
    nets: list[NetCheck]
    stacks: list[StackCheck]
    one_7x7_percent_more: int
    problems: list[str]


def check_against_paper(sources: list[str]) -> PaperCheck:
    """Each source is a net file, or the name of a config for the generator's own output."""
    columns = {config: read_plan(parse_net(deploy_net_text(Variant(config)))) for config in CONFIGS}
    nets = [
        _check_net(source, columns[source.upper()] if source.upper() in CONFIGS else read_plan(source), columns)
        for source in sources or CONFIGS
    ]
    stacks = {stack: _check_stack(*stack) for stack in _STACKS}
    percent_more = round(100 * (stacks[1, 7].weights / stacks[3, 3].weights - 1))
    problems = [problem for net in nets for problem in net.problems]
    if percent_more != paper.ONE_7X7_PERCENT_MORE or any(
        stacks[stack].weights_in_c_squared != weights for stack, weights in paper.STACK_WEIGHTS.items()
    ):
        problems.append("the filter stacks' weights are not the paper's")
    return PaperCheck(nets, list(stacks.values()), percent_more, problems)


def _check_net(source: str, plan: Plan, columns: dict[str, Plan]) -> NetCheck:
    nodes, found = _table_1_column(plan)
    wanted = {config: _table_1_column(column)[1] for config, column in columns.items()}
    matchers = {config: SequenceMatcher(None, entries, found, autojunk=False) for config, entries in wanted.items()}
    stem = Path(source).stem.removesuffix("_deploy")
    config = max(CONFIGS, key=lambda name: (stem == file_stem(name), _likeness(wanted[name], found, matchers[name])))

    problems = []
    # Runs of equal layers confuse an alignment, so lists of one length are compared in step.
    whole = [("replace", 0, len(found), 0, len(found))]
    for _, *bounds in whole if len(found) == len(wanted[config]) else matchers[config].get_opcodes():
        expected_run, positions = wanted[config][bounds[0] : bounds[1]], range(bounds[2], bounds[3])
        for expected, position in zip_longest(expected_run, positions):
            if position is None:
                place, problem = max(0, bounds[3] - 1), f"net {config} has {expected} after this layer"
            elif found[position] != expected:
                place, problem = (
                    position,
                    f"it is {found[position]}, but net {config} has {expected or 'no such layer'}",
                )
            else:
                continue
            problems.append(str(CaffeReproError(problem, nodes[place].origin.location)).partition("\n")[0])

    millions = paper.TABLE_2_MILLIONS[config]
    layers, mean = summarize(plan), mean_layer(plan)
    proper = [layer for layer, planned in zip(layers, plan.layers, strict=True) if planned is not mean]
    param_count, weight_layers = sum(layer.params for layer in proper), sum(bool(layer.blob_shapes) for layer in proper)
    if round(param_count / 1e6) != millions:
        problems.append(f"{source}: it has {counted(param_count, 'parameter')}, but Table 2 says {millions} million")
    work = sum(layer.multiply_accumulates for layer in layers)
    return NetCheck(source, config, weight_layers, param_count, millions, work, layers, problems)


def _likeness(wanted: list[str], found: list[str], matcher: SequenceMatcher[str]) -> float:
    in_step = sum(map(str.__eq__, wanted, found)) / len(found) if len(wanted) == len(found) else 0
    return max(in_step, matcher.ratio())


def _table_1_column(plan: Plan) -> tuple[list[Node], list[str]]:
    """The net in the table's notation, with whatever departs from its fixed settings spelt out."""
    layers = [planned for planned in plan.layers if planned.node.type != "Accuracy"]
    entries = [_entry(plan, planned) for planned in layers]
    for position in range(1, len(layers)):
        bottoms = layers[position].node.bottoms
        if bottoms and bottoms[0] not in layers[position - 1].node.tops:
            entries[position] += f' reading "{bottoms[0].name}"'
    if mean := mean_layer(plan):
        del entries[layers.index(mean)]
        layers.remove(mean)
    return [planned.node for planned in layers], entries


def _entry(plan: Plan, planned: PlannedLayer) -> str:
    layer, options = planned.layer, planned.layer.options
    no_bias = " without bias" if len(planned.specs) == 1 else ""
    if isinstance(layer, Source):
        return f"input {format_shape(plan.shapes[layer.node.tops[0]][1:])}"
    if isinstance(layer, Convolution):
        geometry = layer.geometry
        settings = {"stride": geometry.stride, "pad": geometry.pad, "dilation": geometry.dilation}
        usual = {"stride": (1, 1), "pad": tuple(size // 2 for size in geometry.kernel), "dilation": (1, 1)}
        unusual = "".join(f" {name} {format_shape(value)}" for name, value in settings.items() if value != usual[name])
        groups = f" in {options.group} groups" if options.group > 1 else ""
        return f"conv {format_shape(geometry.kernel)} of width {options.num_output}{unusual}{groups}{no_bias}"
    if isinstance(layer, Pooling):
        pool = layer.geometry(plan.shapes[layer.node.bottoms[0]])
        pad = f" pad {format_shape(pool.pad)}" if any(pool.pad) else ""
        return (
            f"{enum_name(options, 'pool')} pooling {format_shape(pool.kernel)} stride {format_shape(pool.stride)}{pad}"
        )
    match layer.node.type:
        case "InnerProduct":
            return f"FC of width {options.num_output}{no_bias}"
        case "Dropout":
            return f"Dropout {options.dropout_ratio:g}"
        case "ReLU" if options.negative_slope:
            return "leaky ReLU"
        case "SoftmaxWithLoss":
            return "Softmax"
    return layer.node.type


def _check_stack(layers: int, kernel: int) -> StackCheck:
    text = f'input: "0" input_shape {{ dim: [1, {STACK_CHANNELS}, 32, 32] }}' + "".join(
        f'layer {{ name: "{index + 1}" type: "Convolution" bottom: "{index}" top: "{index + 1}" '
        f"convolution_param {{ num_output: {STACK_CHANNELS} kernel_size: {kernel} bias_term: false }} }}"
        for index in range(layers)
    )
    plan = read_plan(parse_net(text))
    field = summarize(plan)[-1].receptive_field
    assert field is not None
    in_c_squared = plan.param_count // STACK_CHANNELS**2
    return StackCheck(
        layers, kernel, field[0], plan.param_count, in_c_squared, paper.STACK_WEIGHTS.get((layers, kernel))
    )
