"""Which Python layers may run: those that the script, or whoever started it, has named. Never the net file."""

import os
import sys

from caffe_repro.graph.ir import Graph
from caffe_repro.layers.host_blobs import HostLayer
from caffe_repro.layers.python_layer import python_layers_allowed
from caffe_repro.net.plan import Plan, plan_net
from caffe_repro.pycaffe.alias import standing_in_for_caffe

TRUSTED_MODULES = "CAFFE_REPRO_PYTHON_LAYERS"


def plan_trusted(graph: Graph) -> Plan:
    named = [name.strip() for name in os.environ.get(TRUSTED_MODULES, "").split(",")]
    python_nodes = [node for node in graph.nodes if node.type == "Python"]
    for node in python_nodes:
        options, origin = node.definition.python_param, node.origin.at("python_param")
        if options.module in named or not options.module:  # the layer itself reports a missing name
            continue
        if options.module not in sys.modules:
            raise origin.at("module").error(
                f'it would import and run the module "{options.module}"',
                hint=f'if you trust that code, put "import {options.module}" in the script, '
                f"or set {TRUSTED_MODULES}={options.module}",
            )
        # Being imported is not enough: so is `os`, and a layer is made by calling what the file names.
        found = vars(sys.modules[options.module]).get(options.layer)
        if not (isinstance(found, type) and issubclass(found, HostLayer)):
            raise origin.at("layer").error(f'module "{options.module}" has no caffe.Layer class "{options.layer}"')
    if not python_nodes:
        return plan_net(graph)
    with python_layers_allowed(), standing_in_for_caffe():
        return plan_net(graph)
