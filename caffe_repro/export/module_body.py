"""The statements of an exported module's __init__ and forward, and the tensors that they name."""

import itertools
import math
from collections import Counter

from torch import Tensor, nn

from caffe_repro.export.expressions import Code, Speller
from caffe_repro.export.ir import Call, Constant, Operand, Trace, Variable
from caffe_repro.export.modules import Module, module_for
from caffe_repro.export.names import escaped, identifier, quoted, unused
from caffe_repro.layers.forks.standalone import Standalone

INDENT = " " * 8
_LONGEST_INLINED = 64


class ModuleBody:
    """A blob that only the next layer reads is called x. Any other has its Caffe name."""

    def __init__(self, trace: Trace):
        self.init_lines: list[str] = []
        self.forward_lines: list[str] = []
        self.tensors: dict[str, Tensor] = {}  # the state_dict
        self.standalones = list(dict.fromkeys(c.function for c in trace.calls if isinstance(c.function, Standalone)))

        self._speller = Speller(self._operand)
        self._attributes = set(dir(nn.Module()))
        self._modules: dict[str, str] = {}
        self._code: dict[Operand, Code] = {}
        self._holders: dict[str, Variable | None] = dict.fromkeys(
            ["self", "torch", "nn", "F", "float", *(standalone.function.__name__ for standalone in self.standalones)]
        )
        self._blob_names = {operand: value.name for value, operand in reversed(trace.values.items())}
        self._blob_names |= {operand: name for name, operand in trace.outputs.items()}

        layers = [list(calls) for _, calls in itertools.groupby(trace.calls, lambda call: call.node)]
        self._uses = Counter(variable for call in trace.calls for variable in call.reads())
        self._last_reader: dict[Operand, float] = {
            variable: position for position, calls in enumerate(layers) for call in calls for variable in call.reads()
        }
        self._last_reader |= dict.fromkeys(trace.outputs.values(), math.inf)

        self.parameters = {name: self._assign(blob, identifier(name, "blob")) for name, blob in trace.inputs.items()}
        for position, calls in enumerate(layers):
            self._add_layer(position, calls)
        self._add_return(trace.outputs)

    def _add_layer(self, position: int, calls: list[Call]) -> None:
        for call in calls:
            code = self._expression(call)
            result = call.results[0]
            is_step = not call.returns_sequence and result not in self._blob_names
            if is_step and self._uses[result] == 1 and len(code.text) <= _LONGEST_INLINED:
                self._code[result] = code
                continue
            if call is calls[-1]:  # no sooner: an expression that waits to be inlined may name a bottom
                self._holders = {
                    name: holder
                    for name, holder in self._holders.items()
                    if holder is None or self._last_reader.get(holder, -1) > position
                }
            names = [self._name_result(result, position, call) for result in call.results]
            targets = f"({names[0]},)" if call.returns_sequence and len(names) == 1 else ", ".join(names)
            lines = code.lines(f"{targets} = ", INDENT)
            layer_name = identifier(call.node.name, "layer")
            if call is calls[-1] and layer_name not in names and f"self.{layer_name}(" not in code.text:
                lines[0] += f"  # {escaped(call.node.name)}"
            self.forward_lines += lines

    def _name_result(self, result: Variable, position: int, call: Call) -> str:
        if result not in self._last_reader:
            return "_"
        if result not in self._blob_names:
            return self._assign(result, "t")
        if self._last_reader[result] == position + 1 and "x" not in self._holders and len(call.node.tops) == 1:
            return self._assign(result, "x")
        return self._assign(result, identifier(self._blob_names[result], "blob"))

    def _assign(self, variable: Variable, wish: str) -> str:
        name = unused(wish, self._holders)
        self._holders[name], self._code[variable] = variable, Code(name)
        return name

    def _add_return(self, outputs: dict[str, Operand]) -> None:
        items = [f"{quoted(name)}: {self._operand(operand).text}" for name, operand in outputs.items()]
        lines = [f"return {{{items[0]}}}"] if len(items) == 1 else ["return {", *(f"    {i}," for i in items), "}"]
        self.forward_lines += [INDENT + line for line in lines]

    def _expression(self, call: Call) -> Code:
        module = module_for(call)
        attribute = module and self._module_attribute(module, call.node.name)
        return self._speller.invocation(attribute, call.args[:1], {}) if attribute else self._speller.call(call)

    def _module_attribute(self, module: Module, layer_name: str) -> str | None:
        """None if some of its tensors already belong to something else."""
        constructor = self._speller.invocation(f"nn.{module.class_name}", module.args, module.options)
        key = f"{constructor.text} {[id(tensor) for tensor in module.tensors.values()] or layer_name}"
        if key not in self._modules:
            if any(tensor in self._code for tensor in module.tensors.values()):
                return None
            name = self._new_attribute(layer_name)
            self.init_lines += constructor.lines(f"self.{name} = ", INDENT)
            for part, tensor in module.tensors.items():
                self._store(tensor, f"{name}.{part}")
            self._modules[key] = f"self.{name}"
        return self._modules[key]

    def _operand(self, operand: Operand) -> Code:
        if isinstance(operand, Constant) and operand not in self._code:
            name, tensor = self._new_attribute(operand.name), operand.tensor
            options = {} if str(tensor.dtype) == "torch.float32" else {"dtype": tensor.dtype}
            empty = self._speller.invocation("torch.zeros", tuple(tensor.shape) or ((),), options).text
            self.init_lines.append(
                f"{INDENT}self.{name} = nn.Parameter({empty})"
                if operand.learns and tensor.is_floating_point()
                else f"{INDENT}self.{name} = nn.Buffer({empty})"
            )
            self._store(operand, name)
        return self._code[operand]

    def _new_attribute(self, wish: str) -> str:
        name = unused(identifier(wish, "layer"), self._attributes)
        self._attributes.add(name)
        return name

    def _store(self, constant: Constant, key: str) -> None:
        self.tensors[key], self._code[constant] = constant.tensor.contiguous(), Code(f"self.{key}")
