"""What to train: the files, with the user's overrides applied."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from caffe_repro.data.opening import how_to_make
from caffe_repro.errors import CaffeReproError
from caffe_repro.graph.ir import Graph
from caffe_repro.graph.rewrite import with_definition
from caffe_repro.net.reading import read_graph, read_net_or_solver
from caffe_repro.net.recognition import vgg_config_of
from caffe_repro.proto import schema
from caffe_repro.proto.positions import HIDE_RAW_BYTES
from caffe_repro.proto.prototxt import NetFile, SolverFile, parse_solver
from caffe_repro.proto.schema import Message, enum_name
from caffe_repro.solver.settings import check_settings, solver_graphs
from caffe_repro.solver.snapshot_files import SnapshotFiles
from caffe_repro.vgg.solvers import solver_text
from caffe_repro.vgg.variant import Variant

_SOURCE_OPTIONS = {"Data": "data_param", "ImageData": "image_data_param", "HDF5Data": "hdf5_data_param"}


@dataclass(frozen=True)
class TrainOptions:
    """None leaves a setting as the files have it."""

    solver: Path | None = None
    train_data: Path | None = None
    val_data: Path | None = None
    weights: Sequence[Path] = ()
    init_from_a: Path | None = None
    fresh: Sequence[str] = ()  # layers not to take from `weights`
    resume: Path | bool = False  # a solverstate, or True for the newest whole one
    keep: int | None = None
    max_iter: int | None = None
    batch_size: int | None = None
    lr: float | None = None
    seed: int | None = None
    out: Path | None = None
    device: str | None = None
    precision: str | None = None
    force: bool = False  # replace another run's snapshots
    allow_upscaling: bool = False
    workers: int | None = None
    memory_limit: int | None = None  # bytes


@dataclass(frozen=True)
class Job:
    solver: SolverFile
    train: Graph
    tests: Sequence[Graph]
    snapshots: SnapshotFiles
    options: TrainOptions
    notes: Sequence[str]  # for the log: which files were used

    @property
    def settings(self) -> Message:
        return self.solver.definition

    def weight_paths(self) -> Sequence[Path]:
        """Those given as options, or else those that the solver names."""
        named = [name.strip() for entry in self.settings.weights for name in entry.split(",")]
        return self.options.weights or [self.solver.origin.at("weights").find(name, "weight file") for name in named]


def read_job(path: Path, options: TrainOptions) -> Job:
    """`path` is a solver or a net."""
    file = read_net_or_solver(path)
    if isinstance(file, NetFile):
        return make_job(_solver_for(file, options.solver), options, file)
    if options.solver:
        raise CaffeReproError("this is a solver, and --solver gives another", path, hint="give the net here")
    return make_job(file, options)


def make_job(solver: SolverFile, options: TrainOptions, net: NetFile | None = None) -> Job:
    solver = solver.editable()
    for field, value in (("max_iter", options.max_iter), ("base_lr", options.lr), ("random_seed", options.seed)):
        if value is not None:
            setattr(solver.definition, field, value)
    check_settings(solver)
    train, tests = solver_graphs(solver, net)
    if 0 in (counts := list(solver.definition.test_iter)) and not solver.definition.test_each_epoch:
        tests = [test for test, count in zip(tests, counts, strict=True) if count]  # a common way to switch tests off
        solver.definition.test_iter[:] = filter(None, counts)
    if options.val_data and not tests:
        raise solver.origin.error(
            "--val-data is given, but this solver never tests", hint="add test_iter and test_interval"
        )
    train = _overridden(train, options.train_data, options.batch_size)
    tests = [_overridden(test, options.val_data, None) for test in tests]
    if solver.definition.HasField("plateau"):
        _choose_plateau_metric(solver, tests[0])
    notes = [f"Solver: {solver.origin.path}", f"Net: {train.origin.path}"]
    if solver.definition.debug_info:
        notes.append("debug_info prints nothing here; caffe-repro verify layers shows every blob and gradient")
    return Job(solver, train, tests, _snapshot_files(solver, options.out), options, notes)


def _solver_for(net: NetFile, given: Path | None) -> SolverFile:
    path = net.origin.path
    beside = path.with_name(f"{path.stem}_solver.prototxt")
    if given or beside.exists():
        solver = read_net_or_solver(given or beside)
        if not isinstance(solver, SolverFile):
            raise CaffeReproError("this file is a net, but a solver is expected here", given or beside)
        return solver
    graph = read_graph(net, "TRAIN")
    if (config := vgg_config_of(graph)) is None:
        raise CaffeReproError("it has no solver", path, hint=f"give --solver FILE, or write {beside}")
    fillers = {node.definition.convolution_param.weight_filler.type for node in graph.nodes}
    recipe = solver_text(Variant(config, init="glorot" if fillers & {"xavier", "msra"} else "gaussian"))
    solver = parse_solver(recipe, f"the paper's recipe (there is no {beside.name})")
    solver.definition.snapshot_prefix = path.stem
    return solver


def _overridden(graph: Graph, data: Path | None, batch_size: int | None) -> Graph:
    sources = [node for node in graph.nodes if node.type in _SOURCE_OPTIONS]
    if data and not data.exists():
        raise CaffeReproError("not found", data, hint=None if data.suffix else how_to_make(data))
    if data and len(sources) > 1:
        raise sources[1].origin.error("the net has several data layers, so their data cannot be given as an option")
    for node in sources if data or batch_size else ():
        definition = schema.copy_of(node.definition)
        source_options = getattr(definition, _SOURCE_OPTIONS[node.type])
        if data:
            source_options.source = str(data).translate(HIDE_RAW_BYTES)
        if batch_size:
            source_options.batch_size = batch_size
        graph = with_definition(graph, node, definition)
    return graph


def _choose_plateau_metric(solver: SolverFile, test: Graph) -> None:
    """Unless the file names an output, the first top-1 accuracy, whatever it is called."""
    plateau = solver.definition.plateau
    outputs = {output.name: test.producers[output] for output in test.outputs}
    if not plateau.HasField("metric"):
        top_1 = (
            n for n, node in outputs.items() if node.type == "Accuracy" and node.definition.accuracy_param.top_k == 1
        )
        plateau.metric = next(top_1, plateau.metric)
    if plateau.metric not in outputs:
        raise test.origin.error(
            f'the plateau rule watches "{plateau.metric}", which is not an output of the test net',
            hint="add an Accuracy layer; a deploy net cannot be trained",
        )


def _snapshot_files(solver: SolverFile, out: Path | None) -> SnapshotFiles:
    settings, own = solver.definition, solver.origin.path
    prefix = settings.snapshot_prefix or str(own.with_suffix(""))
    if Path(prefix).is_dir():
        prefix = str(Path(prefix, own.stem))
    files = SnapshotFiles(prefix, enum_name(settings, "snapshot_format") == "HDF5")
    return replace(files, prefix=str(out / (files.stem or own.stem))) if out else files
