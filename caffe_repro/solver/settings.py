"""Checks a solver file before any work is done, and finds the nets that it names."""

from collections.abc import Iterator

from caffe_repro.errors import counted, did_you_mean
from caffe_repro.graph.ir import Graph
from caffe_repro.graph.state import NetState
from caffe_repro.graph.wiring import build_graph
from caffe_repro.net.reading import read_net_file
from caffe_repro.proto.positions import Origin
from caffe_repro.proto.prototxt import NetFile, SolverFile, net_from_message
from caffe_repro.proto.schema import Message, Phase
from caffe_repro.solver.rates import FIELDS_OF_POLICY
from caffe_repro.solver.updates import RULES
from caffe_repro.vgg.configs import command_that_writes

_TRAIN_NET_FIELDS = ("net", "net_param", "train_net", "train_net_param")


def check_settings(solver: SolverFile) -> None:
    for field, problem, hint in _faults(solver.definition):
        raise solver.origin.at(field).error(problem, hint)


def _faults(settings: Message) -> Iterator[tuple[str, str, str | None]]:
    for field, known in (("type", RULES), ("regularization_type", ("L1", "L2"))):
        yield from _unless_known(field, getattr(settings, field), known)
    needed: tuple[str, ...]
    if settings.HasField("plateau"):
        policy, needed = "the plateau rule", ("gamma",)
        if not settings.test_each_epoch and not any(settings.test_iter):
            yield "plateau", "the plateau rule watches a test net, and there is none", "add #@ test_each_epoch: true"
    else:
        yield from _unless_known("lr_policy", settings.lr_policy, FIELDS_OF_POLICY)
        policy, needed = f'lr_policy "{settings.lr_policy}"', FIELDS_OF_POLICY[settings.lr_policy]
    written = {field.name for field, _ in settings.ListFields()}
    for field in ("base_lr", "max_iter"):
        if field not in written:
            yield field, f"{field} is missing, so nothing would be learnt", None
    for field in needed:
        if field not in written:
            yield "lr_policy", f"{policy} needs {field}", None

    smallest = {"iter_size": 1, "average_loss": 1, "max_iter": 0, "base_lr": 0, "display": 0, "snapshot": 0}
    if "stepsize" in needed and settings.lr_policy == "step":
        smallest["stepsize"] = 1
    if settings.test_iter and not settings.test_each_epoch:
        smallest["test_interval"] = 1
        if min(settings.test_iter) < 0:
            yield "test_iter", "test_iter must be at least 0", None
    for field, least in smallest.items():
        if not getattr(settings, field) >= least:
            yield field, f"{field} must be at least {least}", None
    if settings.type in ("AdaGrad", "RMSProp") and settings.momentum:
        yield "momentum", f"{settings.type} takes no momentum", None
    if settings.type == "RMSProp" and not 0 <= settings.rms_decay < 1:
        yield "rms_decay", "rms_decay must be at least 0 and below 1", None
    if settings.type == "Adam" and not (settings.momentum < 1 and settings.momentum2 < 1):
        yield "momentum", "Adam's momentum and momentum2 must be below 1", None


def _unless_known(field: str, value: str, known: Message) -> Iterator[tuple[str, str, str | None]]:
    if value not in known:
        problem = f'unknown {field} "{value}"' if value else f"{field} is missing"
        yield field, problem, did_you_mean(value, known) or f"use one of {', '.join(known)}"


def solver_graphs(solver: SolverFile, replacement: NetFile | None = None) -> tuple[Graph, list[Graph]]:
    """The train net and the test nets. `replacement` stands in for the train net that the solver names."""
    settings, origin = solver.definition, solver.origin
    given = [field for field in _TRAIN_NET_FIELDS if settings.HasField(field)]
    if len(given) > 1 or not (given or replacement):
        raise origin.error(f"exactly one of {', '.join(_TRAIN_NET_FIELDS)} must give the net to train")
    main = replacement or _net(getattr(settings, given[0]), origin.at(given[0]))

    tests = [
        _net(value, origin.at(field, index))
        for field in ("test_net_param", "test_net")
        for index, value in enumerate(getattr(settings, field))
    ]
    count = len(settings.test_iter) or (max(1, len(tests)) if settings.test_each_epoch else 0)
    if not given or given[0].startswith("net"):
        tests += [main] * (count - len(tests))
    if len(tests) != count:
        raise origin.at("test_iter").error(
            f"it has {counted(count, 'test_iter value')} for {counted(len(tests), 'test net')}"
        )
    if len(settings.test_state) not in (0, count):
        raise origin.at("test_state").error(
            f"it has {counted(len(settings.test_state), 'test state')} for {counted(count, 'test net')}"
        )
    return _graph(main, "TRAIN", [settings.train_state]), [
        _graph(net, "TEST", settings.test_state[index : index + 1]) for index, net in enumerate(tests)
    ]


def _net(value: str | Message, origin: Origin) -> NetFile:
    if not isinstance(value, str):
        return net_from_message(value, origin)
    command = command_that_writes(origin.candidates(value)[-1])
    path = origin.find(value, "net file", hint=command and f"make it with: {command}")
    return read_net_file(path)


def _graph(net: NetFile, phase: Phase, states: list[Message]) -> Graph:
    state = NetState(phase)
    for overlay in (net.definition.state, *states):
        state = state.overlaid(overlay)
    return build_graph(net, state)
