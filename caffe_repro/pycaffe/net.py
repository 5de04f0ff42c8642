"""pycaffe's Net."""

import logging
import os
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from caffe_repro.errors import CaffeReproError, StrPath, did_you_mean, some_of
from caffe_repro.files import atomic_output
from caffe_repro.graph.wiring import AUTOMATIC_TOP
from caffe_repro.net.matching import Match, match_weights
from caffe_repro.net.module import save_weights
from caffe_repro.net.reading import read_graph
from caffe_repro.proto.blobs import Floats
from caffe_repro.proto.schema import PHASES, format_shape
from caffe_repro.proto.weights import read_weights
from caffe_repro.pycaffe.engine import Engine, script_object
from caffe_repro.pycaffe.feeding import MemoryRunner
from caffe_repro.pycaffe.runtime import draw_seed
from caffe_repro.pycaffe.trust import plan_trusted

log = logging.getLogger(__name__)

Arrays = dict[str, Floats]
Names = Iterable[str] | None


class Net:
    """`Net(file, phase, level=0, stages=None, weights=None)`, or the older `Net(file, weights, phase)`."""

    def __init__(self, network_file: StrPath, *arguments: Any, **keywords: Any):
        is_older_form = bool(arguments) and isinstance(arguments[0], str | bytes | os.PathLike)
        names = ("weights", "phase") if is_older_form else ("phase", "level", "stages", "weights")
        given = dict(zip(names, arguments, strict=False)) | keywords
        phase, level, stages, weights = (given.pop(name, None) for name in ("phase", "level", "stages", "weights"))
        if given or len(arguments) > len(names) or phase not in range(len(PHASES)):
            raise CaffeReproError(
                "Net takes (file, phase, level=0, stages=None, weights=None) or (file, weights, phase)",
                hint="the phase is caffe.TRAIN or caffe.TEST",
            )
        plan = plan_trusted(read_graph(os.fsdecode(network_file), PHASES[phase], stages or (), level or 0))
        match = None if weights is None else match_weights(plan, [read_weights(os.fsdecode(weights))], allow_fresh=True)
        self._attach(Engine(plan, match, draw_seed()))
        if match:
            self._note_loaded(match, weights)

    @classmethod
    def _around(cls, engine: Engine) -> Self:
        net = cls.__new__(cls)
        net._attach(engine)
        return net

    def _attach(self, engine: Engine) -> None:
        self._engine, self._path, self._loaded = engine, engine.plan.graph.origin.path, set[str]()
        runners, wired = engine.runners, [runner.wired for runner in engine.runners]
        self.blobs = OrderedDict(engine.named_blobs)
        self.layers = [script_object(runner) for runner in runners]
        self._layer_names, self._blob_names = [layer.name for layer in wired], list(self.blobs)
        self._blobs = list(self.blobs.values())
        self.layer_dict = OrderedDict(zip(self._layer_names, self.layers, strict=True))
        self.params = OrderedDict((runner.wired.name, runner.blobs) for runner in runners if runner.blobs)
        self.top_names = OrderedDict((layer.name, [top.name for top in layer.tops]) for layer in wired)
        self.bottom_names = OrderedDict((layer.name, [bottom.name for bottom in layer.bottoms]) for layer in wired)
        self.inputs = [top.name for runner in runners if runner.type == "Input" for top in runner.wired.tops]
        read = {bottom for layer in wired for bottom in layer.bottoms}
        self.outputs = sorted({top.name for layer in wired for top in layer.tops if top not in read} - {AUTOMATIC_TOP})
        self.blob_loss_weights = OrderedDict(
            (top.name, weight) for layer in wired for top, weight in zip(layer.tops, layer.loss_weights, strict=True)
        )
        self._backward_is_idle = not any(layer.needs_backward for layer in wired)

    def reshape(self) -> None:
        """Spreads the inputs' shapes through the net, which a forward pass also does."""
        self._engine.reshape()

    def forward(self, blobs: Names = None, start: str | None = None, end: str | None = None, **inputs: Any) -> Arrays:
        """Runs the layers from `start` to `end`. Returns views of the outputs, or of `end`'s tops, and of `blobs`."""
        first, last = self._index(start, 0), self._index(end, len(self.layers) - 1)
        wanted = self._blob_list(self.outputs if end is None else self.top_names[end], blobs)
        self._fill("data", inputs, self.inputs, "inputs")
        self._forward(first, last)
        return {name: self.blobs[name].data for name in wanted}

    def backward(self, diffs: Names = None, start: str | None = None, end: str | None = None, **seeds: Any) -> Arrays:
        """From `start` down to `end`. Returns the live diffs of the inputs, or of `end`'s bottoms, and of `diffs`."""
        first, last = self._index(start, len(self.layers) - 1), self._index(end, 0)
        wanted = self._blob_list(self.inputs if end is None else self.bottom_names[end], diffs)
        self._fill("diff", seeds, self.outputs, "outputs")
        self._backward(first, last)
        return {name: self.blobs[name].diff for name in wanted}

    def _forward(self, start: int, end: int) -> float:
        return self._engine.run_forward(self._engine.runners[start : end + 1])

    def _backward(self, start: int, end: int) -> None:
        if self._backward_is_idle:
            log.warning("%s: as in Caffe, backward does nothing here; put force_backward: true in the net", self._path)
            self._backward_is_idle = False  # once is enough
        self._engine.run_backward(reversed(self._engine.runners[end : start + 1]))

    def _index(self, layer: str | None, default: int) -> int:
        if layer is not None and layer not in self.layer_dict:
            raise CaffeReproError(f'there is no layer "{layer}"', self._path, did_you_mean(str(layer), self.layer_dict))
        return default if layer is None else self._layer_names.index(layer)

    def _blob_list(self, usual: Sequence[str], extra: Names) -> list[str]:
        names = [*usual, *([extra] if isinstance(extra, str) else extra or ())]
        for name in names:
            if name not in self.blobs:
                raise CaffeReproError(f'there is no blob "{name}"', self._path, did_you_mean(str(name), self.blobs))
        return names

    def _fill(self, side: str, given: Mapping[str, Any], names: Sequence[str], what: str) -> None:
        if given and given.keys() != set(names):
            raise CaffeReproError(
                f"the net's {what} are {some_of(names)}, but it was given {some_of(given)}", self._path
            )
        for name, values in given.items():
            target, values = getattr(self.blobs[name], side), np.asarray(values)
            try:
                if target.ndim and values.shape[:1] != target.shape[:1]:
                    raise ValueError
                target[...] = values
            except ValueError:
                raise CaffeReproError(
                    f'blob "{name}" is {format_shape(target.shape)}, but it was given {format_shape(values.shape)}',
                    self._path,
                    hint=f'to change its shape, first call net.blobs["{name}"].reshape(...)',
                ) from None

    def forward_all(self, blobs: Names = None, **inputs: Any) -> Arrays:
        """Any number of rows, in batches of the net's size. Returns copies."""
        return self._joined([_copied(self.forward(blobs, **batch)) for batch in self._batch(inputs)], inputs)

    def forward_backward_all(self, blobs: Names = None, diffs: Names = None, **given: Any) -> tuple[Arrays, Arrays]:
        """`given` holds inputs, and the diffs of outputs."""
        outputs, gradients = [], []
        for batch in self._batch(given):
            seeds = {name: batch.pop(name) for name in self.outputs if name in batch}
            outputs.append(_copied(self.forward(blobs, **batch)))
            gradients.append(_copied(self.backward(diffs, **seeds)))
        return self._joined(outputs, given), self._joined(gradients, given)

    def _batch(self, given: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        """The last is filled up with zeros."""
        lengths, size = {len(rows) for rows in given.values()}, self._blobs[0].num
        if len(lengths) != 1 or 0 in lengths:
            raise CaffeReproError(f"give {some_of(self.inputs)} by name, with the same number of rows", self._path)
        for start in range(0, lengths.pop(), size):
            parts = {name: np.asarray(rows[start : start + size]) for name, rows in given.items()}
            yield {n: np.pad(part, [(0, size - len(part))] + [(0, 0)] * (part.ndim - 1)) for n, part in parts.items()}

    def _joined(self, batches: list[Arrays], given: Mapping[str, Any]) -> Arrays:
        """What has a row for each sample loses the padding's rows. A scalar gives one value for each batch."""
        rows, size = len(next(iter(given.values()))), self._blobs[0].num
        return {
            name: np.concatenate([np.atleast_1d(batch[name]) for batch in batches])[
                : rows if first.shape[:1] == (size,) else None
            ]
            for name, first in batches[0].items()
        }

    def set_input_arrays(self, data: Any, labels: Any) -> None:
        memory = next((runner for runner in self._engine.runners if isinstance(runner, MemoryRunner)), None)
        if memory is None:
            raise CaffeReproError("set_input_arrays needs a MemoryData layer, and the net has none", self._path)
        memory.set_arrays(data, labels)

    def clear_param_diffs(self) -> None:
        self._engine.zero_grad()

    def copy_from(self, weights: StrPath) -> None:
        """By layer name, from a caffemodel or from HDF5."""
        plan, stored, blobs = self._engine.plan, read_weights(weights), self._engine.param_blobs
        match, names = match_weights(plan, [stored], allow_fresh=True), {layer.name for layer in stored.layers}
        # A match also holds the blobs that are written in the net file, which the script may have changed since.
        for index in {index for planned in plan.layers if planned.node.name in names for index in planned.params}:
            if index in match.values:
                blobs[index].assign(match.values[index])
        self._note_loaded(match, weights)

    load_hdf5 = copy_from

    def _note_loaded(self, match: Match, weights: StrPath) -> None:
        self._loaded.update(match.copied)
        if fresh := [name for name in match.fresh if name not in self._loaded]:
            log.warning("%s has no weights for these layers, which stay as they are: %s", weights, ", ".join(fresh))

    def share_with(self, other: "Net") -> None:
        """Layers of the same name use the other net's weights from now on. Diffs stay separate."""
        shared = self._engine.share_weights_of(other._engine)
        if self.params and not shared:
            raise CaffeReproError(
                "no layer with weights has the same name in the other net, so nothing would be shared",
                self._path,
                hint=f"it has {some_of(self.params)}; the other has {some_of(other.params)}",
            )
        self._loaded.update(shared)

    def save(self, path: StrPath) -> None:
        plan, blobs = self._engine.plan, self._engine.param_blobs
        for param, blob in zip(plan.params, blobs, strict=True):
            if tuple(blob.shape) != param.shape:
                raise param.owner.origin.error(
                    f"its {param.spec.name} has been reshaped, so it no longer fits the layer",
                    hint="write a prototxt with the new sizes, and copy the values into that net",
                )
        save_weights(os.fsdecode(path), plan, [blob.data for blob in blobs])

    def save_hdf5(self, path: StrPath) -> None:
        with atomic_output(path) as partial:
            named = partial.with_name(f"{partial.name}.h5")  # the suffix chooses the format
            self.save(named)
            named.replace(partial)


def _copied(views: Arrays) -> Arrays:
    return {name: view.copy() for name, view in views.items()}
