"""Runs dump_caffe.py under real Caffe, in a process of its own because Caffe aborts on any error."""

import logging
import os
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path

from google.protobuf import text_format

from caffe_repro.errors import CaffeReproError
from caffe_repro.files import os_errors
from caffe_repro.layers.sources import Source
from caffe_repro.net.plan import Plan
from caffe_repro.proto import schema
from caffe_repro.verify.dump import DUMP_SCRIPT

log = logging.getLogger(__name__)

_WITHOUT_CAFFE = "or make a dump on a machine that has Caffe: caffe-repro verify layers --write-script dump_caffe.py"
_GLOG_FAULT = re.compile(r"^(?:[EF]\d{4} [^\]]*|\[libprotobuf ERROR[^\]]*)\] (.*)", re.MULTILINE)


def run_dump_script(plan: Plan, arguments: Sequence[object]) -> None:
    python = os.environ.get("CAFFE_PYTHON")
    if not python:
        raise CaffeReproError("CAFFE_PYTHON is not set", hint=f"set it to a Python that has pycaffe, {_WITHOUT_CAFFE}")
    log.info("Running %s in real Caffe", plan.graph.origin.path)
    environment = dict(os.environ)
    if any(node.type == "Python" for node in plan.graph.nodes):
        folders = [environment.get("PYTHONPATH"), str(Path.cwd()), str(plan.graph.origin.path.parent)]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    with os_errors("run CAFFE_PYTHON", python):
        command = [python, str(DUMP_SCRIPT), *map(str, arguments)]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
    if done.returncode == 0:
        return
    last_line = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
    reason = next(iter(_GLOG_FAULT.findall(done.stderr)), last_line).removeprefix("error: ").strip()
    if reason.startswith(("ImportError", "ModuleNotFoundError")):
        raise CaffeReproError(reason, python, f"set CAFFE_PYTHON to a Python that has pycaffe, {_WITHOUT_CAFFE}")
    hint = "give --no-gradients if a layer has no backward pass" if "Not Implemented" in reason else None
    raise CaffeReproError(f"real Caffe stopped on this net: {reason}", plan.graph.origin.path, hint)


def touches_files(plan: Plan) -> bool:
    """Whether Caffe, given the net as it is, would open a data source or write a file."""
    sources = [source.node.type for source in plan.sources]
    return not set(sources) <= {"Input", "MemoryData"} or any(node.type == "HDF5Output" for node in plan.graph.nodes)


def stand_in_text(plan: Plan) -> str:
    """The net in current syntax, with Input layers of the planned shapes for its sources."""
    net = schema.NetParameter(name=plan.graph.name)
    for planned in plan.layers:
        node = planned.node
        if isinstance(planned.layer, Source):
            shapes = [{"dim": plan.shapes[top]} for top in node.tops]
            net.layer.add(name=node.name, type="Input", top=node.definition.top, input_param={"shape": shapes})
        elif node.type == "HDF5Output":
            net.layer.add(name=node.name, type="Silence", bottom=node.definition.bottom)
        else:
            net.layer.append(node.definition)
            for rules in ("include", "exclude"):
                net.layer[-1].ClearField(rules)
    return text_format.MessageToString(net)
