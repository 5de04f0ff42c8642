"""The ONNX export: torch's own exporter, run on the same module that the PyTorch export writes."""

import bisect
import logging
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from caffe_repro import __version__
from caffe_repro.errors import CaffeReproError, needs_extra
from caffe_repro.export.checking import TOLERANCE, Example, check_each_layer, outputs_are_blind
from caffe_repro.export.free_axes import InputShapes
from caffe_repro.export.ir import Constant, Operand, Trace
from caffe_repro.export.names import unused
from caffe_repro.export.onnx_gaps import with_gaps_filled
from caffe_repro.export.source import SOURCE_FILE, describe, write_source
from caffe_repro.export.support import refusal
from caffe_repro.graph.ir import Graph
from caffe_repro.net.module import Net, to_array
from caffe_repro.proto.blobs import Floats

with needs_extra("onnx"):
    import onnx
    import onnxruntime
    import onnxscript  # noqa: F401 - torch's exporter would ask for it only after all the tracing

log = logging.getLogger(__name__)

OPSET = 18
LARGEST_SINGLE_FILE = 2**31 - 2**24  # protobuf's limit, less room for the graph
_SMALLEST_EXTERNAL_TENSOR = 1024  # bytes; runtimes need shapes and axes in the model itself


class _ConversionError(Exception):
    """Its cause is whatever torch's exporter raised."""


def data_file(path: Path) -> Path:
    """Where the weights go if they do not fit in the model's own file."""
    return path.with_name(f"{path.name}.data")


def write_onnx(trace: Trace, net: Net, shapes: InputShapes, examples: list[Example], path: Path) -> float:
    """Writes the model, runs it in onnxruntime, and returns the largest error."""
    graph = net.plan.graph
    trace = with_gaps_filled(trace).computing(_apart_from_inputs(trace))
    blobs = _every_blob(trace)
    try:
        model = _convert(replace(trace, outputs=blobs), graph, shapes)
    except _ConversionError as error:
        raise _blame(trace, graph, shapes, error) from error

    # The inner blobs were outputs only so as to get their names.
    inner = model.graph.output[len(trace.outputs) :]
    model.graph.value_info.extend(inner)
    del model.graph.output[len(trace.outputs) :]
    _save(model, path)

    errors = [
        max(example.errors(dict(zip(example.outputs, results, strict=True))).values())
        for example, results in zip(examples, _run(path, examples, graph), strict=True)
    ]
    if max(errors) <= TOLERANCE and not outputs_are_blind(examples):
        return max(errors)

    # The outputs do not settle it: a layer such as ArgMax can turn a rounding error into a large one.
    model.graph.output.extend(inner)
    onnx.save(model, probe := path.with_name(f"{path.name}.blobs"), "protobuf")
    own_errors = []
    for example, results in zip(examples, _run(probe, examples, graph), strict=True):
        arrays: dict[Operand, Floats] = {trace.inputs[name]: array for name, array in example.inputs.items()}
        arrays |= zip(blobs.values(), results, strict=True)
        arrays |= {known: to_array(known.tensor) for known in trace.values.values() if isinstance(known, Constant)}
        exported = {value: arrays[operand] for value, operand in trace.values.items() if operand in arrays}
        own_errors.append(check_each_layer(net, example, exported))
    if max(errors) <= TOLERANCE:
        return max(errors + own_errors)
    log.warning(
        "The net magnifies rounding errors: its outputs differ from the reference by %.1e, "
        "although each layer, given the same bottoms, agrees within %.1e",
        max(errors),
        max(own_errors),
    )
    return max(errors)


def _save(model: Any, path: Path) -> None:
    if sum(len(tensor.raw_data) for tensor in model.graph.initializer) > LARGEST_SINGLE_FILE:
        for tensor in model.graph.initializer:
            if len(tensor.raw_data) >= _SMALLEST_EXTERNAL_TENSOR:
                onnx.external_data_helper.set_external_data(tensor, data_file(path).name)
    onnx.save(model, path, "protobuf")


def _apart_from_inputs(trace: Trace) -> dict[str, Operand]:
    """ONNX gives each name one value, so a blob that is changed in place cannot be both input and output."""
    taken = {*trace.inputs, *trace.outputs}
    names = {name: unused(f"{name}_out", taken) for name in trace.outputs if name in trace.inputs}
    for name, new in names.items():
        log.warning('"%s" is both an input and an output, so the output is named "%s"', name, new)
    return {names.get(name, name): operand for name, operand in trace.outputs.items()}


def _every_blob(trace: Trace) -> dict[str, Operand]:
    """The outputs, then the inner blobs. Of those that share a name, the last has it, as in Caffe."""
    blobs = dict(trace.outputs)
    unnamed = {result for call in trace.calls for result in call.results}.difference(blobs.values())
    for value, operand in reversed(trace.values.items()):
        if operand in unnamed:
            unnamed.remove(operand)
            blobs[unused(value.name or "blob", {*blobs, *trace.inputs})] = operand
    return blobs


def _convert(trace: Trace, graph: Graph, shapes: InputShapes) -> Any:
    source = write_source(trace, graph)
    namespace: dict[str, Any] = {"__name__": "model", "__file__": SOURCE_FILE}
    exec(compile(source.text, SOURCE_FILE, "exec"), namespace)
    module = namespace[source.class_name]().eval()
    module.load_state_dict(source.tensors, assign=True)
    free = [
        {axis: size for axis, size in enumerate(pattern) if isinstance(size, str)}
        for pattern in trace.patterns.values()
    ]
    with _taming_the_exporter():
        program = torch.onnx.export(
            module,
            tuple(torch.zeros(shape) for shape in shapes.values()),
            dynamic_shapes=[dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in free],
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    _name_axes(model.graph, free)
    _name_values(model.graph, [*trace.inputs, *trace.outputs])
    model.graph.name = graph.name or "net"
    model.producer_name, model.producer_version = "caffe-repro", __version__
    model.doc_string = "\n".join(describe(replace(trace, outputs={})))
    return model


def _name_axes(graph: Any, free: list[dict[int, str]]) -> None:
    names = {
        value.type.tensor_type.shape.dim[axis].dim_param: name
        for value, axes in zip(graph.input, free, strict=True)
        for axis, name in axes.items()
    }
    for value in (*graph.input, *graph.output, *graph.value_info):
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param:
                dim.dim_param = re.sub(r"\w+", lambda symbol: names.get(symbol[0], symbol[0]), dim.dim_param)


def _name_values(graph: Any, names: list[str]) -> None:
    """Gives the inputs and outputs these names, and other names to any values that had them."""
    renamed = dict(zip((value.name for value in (*graph.input, *graph.output)), names, strict=True))
    others = {*(tensor.name for tensor in graph.initializer), *(top for node in graph.node for top in node.output)}
    taken = others | set(names)
    for name in sorted((others - renamed.keys()) & set(names)):
        renamed[name] = unused(name, taken)
        taken.add(renamed[name])
    _rename(graph, renamed)


def _rename(graph: Any, names: Mapping[str, str]) -> None:
    """Also drops the exporter's notes, which hold the user's paths."""
    graph.ClearField("metadata_props")
    for value in (*graph.input, *graph.output, *graph.value_info, *graph.initializer):
        value.name = names.get(value.name, value.name)
        value.ClearField("metadata_props")
    for node in graph.node:
        node.input[:], node.output[:] = ([names.get(n, n) for n in listed] for listed in (node.input, node.output))
        node.ClearField("metadata_props")
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _rename(attribute.g, names)


def _blame(trace: Trace, graph: Graph, shapes: InputShapes, error: BaseException) -> CaffeReproError:
    """The exporter's errors do not know our layers, so this looks for the first call that fails."""

    def fails(index: int) -> bool:
        try:
            _convert(trace.computing({"": trace.calls[index].results[0]}), graph, shapes)
        except _ConversionError:
            return True
        return False

    first = bisect.bisect_left(range(len(trace.calls) - 1), True, key=fails)
    while error.__cause__:
        error = error.__cause__
    detail = str(error).strip().partition("\n")[0]
    return refusal(trace.calls[first].node, f"torch cannot convert it to ONNX ({detail})")


def _run(path: Path, examples: list[Example], graph: Graph) -> list[list[Floats]]:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # what goes wrong is raised as well
    options.intra_op_num_threads = torch.get_num_threads()
    try:
        onnx.checker.check_model(path)
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        return [session.run(None, example.inputs) for example in examples]
    except Exception as error:  # onnxruntime's errors have no base class of their own
        raise graph.origin.error(f"its ONNX export does not run, so nothing was written: {error}") from error


@contextmanager
def _taming_the_exporter() -> Iterator[None]:
    """It warns of its own internals, which a user can do nothing about, and its passes fail with any type."""
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:
        raise _ConversionError from error
    finally:
        logging.disable(disabled)
