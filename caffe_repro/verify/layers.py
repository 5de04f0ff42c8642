"""`verify layers`: a net against real Caffe, torchvision or a dump."""

import tempfile
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from caffe_repro.errors import CaffeReproError, StrPath, did_you_mean
from caffe_repro.fast.precision import choose_device, set_tf32
from caffe_repro.files import os_errors, write_text
from caffe_repro.net.matching import match_weights
from caffe_repro.net.memory import check_params_fit
from caffe_repro.net.plan import Plan, plan_net
from caffe_repro.net.reading import read_graph
from caffe_repro.progress import Tracker, untracked
from caffe_repro.proto.blobs import Floats
from caffe_repro.proto.positions import MissingFileError
from caffe_repro.proto.schema import Phase, Shape
from caffe_repro.proto.weights import read_weights
from caffe_repro.verify import caffe_runner
from caffe_repro.verify.comparison import TOLERANCE, Comparison, compare
from caffe_repro.verify.dump import Dump, open_dump
from caffe_repro.verify.torchvision_vgg import random_params, torchvision_dump


@dataclass(frozen=True)
class Trial:
    """What to run. A dump made earlier has fixed all of this already."""

    phase: Phase = "TEST"
    stages: tuple[str, ...] = ()
    level: int = 0
    inputs: Mapping[str, Floats] = field(default_factory=dict)  # the others are random
    shapes: Mapping[str, Shape] = field(default_factory=dict)  # for sources whose data is absent
    batch_size: int | None = None
    seed: int = 0
    gradients: bool = True


def verify_layers(
    net: StrPath,
    weights: StrPath | None,
    against: StrPath,
    trial: Trial | None = None,
    tolerance: float = TOLERANCE,
    device: str = "cpu",
    track: Tracker = untracked,
) -> Comparison:
    """`against` is "caffe", "torchvision" or a dump's path. Without `weights`, both sides get the same random ones."""
    chosen = choose_device(device)
    if chosen.type == "cuda":
        set_tf32(False)
    if against == "torchvision":
        trial = trial or Trial()
        plan = _plan_trial(net, trial, resize_batch=True)
        params = _read_params(plan, weights) if weights else random_params(plan, trial.seed)
        dump = torchvision_dump(plan, params, trial.inputs, trial.seed, trial.gradients)
        return compare(plan, dump, params, tolerance, chosen, track)
    with tempfile.TemporaryDirectory() as scratch:
        if against == "caffe":
            against = dump_with_caffe(net, weights, trial or Trial(), Path(scratch))
        elif Path(against).suffix != ".npz" and not zipfile.is_zipfile(against):
            raise _unknown_side(str(against))
        elif trial not in (None, Trial()):
            raise CaffeReproError(
                "a dump has its own phase, inputs and seed", against, hint="give those options to dump_caffe.py"
            )
        with open_dump(against) as dump:
            plan = plan_for_dump(net, dump)
            _check_weights_go_with(dump, weights)
            return compare(plan, dump, _read_params(plan, weights) if weights else None, tolerance, chosen, track)


def _unknown_side(against: str) -> CaffeReproError:
    hint = did_you_mean(against, ("caffe", "torchvision"))
    if against.endswith(".onnx"):
        hint = "export has checked that file against this net already; --against caffe checks this net against Caffe"
    return CaffeReproError(f'--against takes caffe, torchvision or a dump\'s .npz file, not "{against}"', hint=hint)


def dump_with_caffe(net: StrPath, weights: StrPath | None, trial: Trial, folder: Path) -> Path:
    # Our own reading comes first: its errors name the line, where Caffe would only abort.
    plan = _plan_trial(net, trial, resize_batch=False)
    if weights:
        _read_params(plan, weights)
    # Caffe gets the user's own file where it can, so that the reading of it is checked too.
    if trial.shapes or caffe_runner.touches_files(plan):
        write_text(net := folder / "net.prototxt", caffe_runner.stand_in_text(plan))
    arguments: list[object] = [Path(file).absolute() for file in (net, weights) if file]
    arguments += [f"--out={folder / 'dump.npz'}", f"--phase={trial.phase}", f"--level={trial.level}"]
    arguments += [f"--seed={trial.seed}", *(f"--stage={stage}" for stage in trial.stages)]
    if trial.inputs:
        np.savez(folder / "inputs.npz", **trial.inputs)  # type: ignore[arg-type]
        arguments.append(f"--inputs={folder / 'inputs.npz'}")
    if trial.batch_size:
        arguments.append(f"--batch-size={trial.batch_size}")
    if not trial.gradients:
        arguments.append("--no-gradients")
    caffe_runner.run_dump_script(plan, arguments)
    return folder / "dump.npz"


def plan_for_dump(net: StrPath, dump: Dump) -> Plan:
    """The net in the dump's state, with the dump's input shapes, so that no data need be opened."""
    graph = read_graph(net, dump.phase, dump.stages, dump.level)
    shapes = {
        top.name: array.shape
        for number, (node, dumped) in enumerate(zip(graph.nodes, dump.layers, strict=False))
        if not node.bottoms and dumped.type not in ("Parameter", "DummyData")
        for top, array in zip(node.tops, dump.all(number, "top"), strict=False)
    }
    return plan_net(graph, shapes)


def read_inputs(path: StrPath) -> dict[str, Floats]:
    try:
        with os_errors("read", path), Path(path).open("rb") as file:
            return {name: np.asarray(array, np.float32) for name, array in np.lib.npyio.NpzFile(file).items()}
    except (zipfile.BadZipFile, ValueError, TypeError) as error:
        hint = 'save one array of numbers for each input: numpy.savez("inputs.npz", data=images)'
        raise CaffeReproError("this is not an .npz file of inputs", path, hint) from error


def _plan_trial(net: StrPath, trial: Trial, resize_batch: bool) -> Plan:
    graph = read_graph(net, trial.phase, trial.stages, trial.level)
    given = {name: array.shape for name, array in trial.inputs.items()}
    try:
        plan = plan_net(graph, {**trial.shapes, **given})
    except MissingFileError as missing:
        hint = "the data itself is not needed: give each of the layer's tops as --input-shape NAME=1x3x224x224"
        raise CaffeReproError(missing.problem, missing.where, hint) from missing
    if resize_batch and trial.batch_size:
        shapes = {name: (trial.batch_size, *plan.shapes[value][1:]) for name, value in plan.inputs.items()}
        plan = plan_net(graph, shapes | given)
    check_params_fit(plan)
    return plan


def _read_params(plan: Plan, weights: StrPath) -> list[Floats]:
    values = match_weights(plan, [read_weights(weights)]).values
    return [values[index] for index in range(len(plan.params))]


def _check_weights_go_with(dump: Dump, weights: StrPath | None) -> None:
    if dump.weights and not weights:
        raise CaffeReproError(f"it was made with the weights {dump.weights}", dump.path, "give them after the net")
    if weights and not dump.weights:
        raise CaffeReproError("it was made with random weights, which it holds", dump.path, f"leave out {weights}")
