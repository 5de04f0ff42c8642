"""The `Python` layer type. A net file must not run code by itself, so its module is imported only on request."""

import logging
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from importlib import import_module, invalidate_caches
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from caffe_repro.errors import CaffeReproError
from caffe_repro.layers.base import BlobSpec, Layer
from caffe_repro.layers.fillers import GivenValues
from caffe_repro.layers.lazy import Tensor
from caffe_repro.layers.registry import at_least, register
from caffe_repro.proto.schema import Shape

if TYPE_CHECKING:
    from caffe_repro.layers.host_blobs import Blob
    from caffe_repro.proto.blobs import Floats

log = logging.getLogger(__name__)

_allowed = ContextVar("python_layers_allowed", default=False)


@contextmanager
def python_layers_allowed(allowed: bool = True) -> Iterator[None]:
    """Nets planned inside the block may import the modules that their Python layers name."""
    token = _allowed.set(allowed or _allowed.get())
    try:
        yield
    finally:
        _allowed.reset(token)


@register("Python", options="python_param", bottoms=at_least(0), tops=at_least(0))
class PythonLayer(Layer):
    """Drives a pycaffe layer class on the CPU, through setup, reshape, forward and backward."""

    instance: Any = None
    _told_training: bool
    _has_warned = False

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        if self.instance is None:
            self._set_up(bottoms)
        for blob, shape in zip(self._bottoms, bottoms, strict=True):
            blob.reshape(*shape)
        self._call("reshape", self._bottoms, self._tops)
        return [top.shape for top in self._tops]

    def blob_specs(self, *bottoms: Shape) -> list[BlobSpec]:
        return self._specs

    def forward(self, *bottoms: Tensor, **blobs: Tensor) -> list[Tensor]:
        from caffe_repro.layers.host_function import HostFunction

        return list(HostFunction.apply(self, *bottoms, *blobs.values()))

    def forward_on_host(self, arrays: Sequence["Floats"]) -> list["Floats"]:
        """From the bottoms and then the blobs, to the tops."""
        for blob, values in zip(self._operands, arrays, strict=True):
            blob.assign(values)
        for bottom in self._bottoms:
            bottom.diff[...] = 0  # not later: some losses write their gradient in forward
        if self._told_training != self.training:  # not otherwise: many layers keep a `phase` of their own
            self._tell_phase()
        self._call("reshape", self._bottoms, self._tops)
        self._call("forward", self._bottoms, self._tops)
        self._warn_of_changed_bottoms(arrays)
        return [top.data.copy() for top in self._tops]

    def _tell_phase(self) -> None:
        self.instance.phase, self._told_training = int(not self.training), self.training

    def _warn_of_changed_bottoms(self, arrays: Sequence["Floats"]) -> None:
        for value, blob, given in zip(self.node.bottoms, self._bottoms, arrays, strict=False):
            if not self._has_warned and blob not in self._tops and blob.data.tobytes() != given.tobytes():
                self._has_warned = True
                place = self.node.origin.location
                log.warning(
                    '%s changed its bottom "%s"; unlike in Caffe, other layers do not see that', place, value.name
                )

    def backward_on_host(self, top_diffs: Sequence["Floats"], wanted: Sequence[bool]) -> list["Floats"]:
        """The diffs of the bottoms and then the blobs, for the latest forward pass."""
        for blob in self.instance.blobs:
            blob.diff[...] = 0
        for top, diff in zip(self._tops, top_diffs, strict=True):
            top.diff[...] = diff
        self._call("backward", self._tops, list(wanted[: len(self._bottoms)]), self._bottoms)
        return [blob.diff.copy() for blob in self._operands]

    @property
    def is_random(self) -> bool:
        return not self.node.bottoms  # it reads data

    @property
    def _operands(self) -> list["Blob"]:
        return [*self._bottoms, *self.instance.blobs]

    def _set_up(self, bottoms: tuple[Shape, ...]) -> None:
        from caffe_repro.layers.host_blobs import Blob, BlobVec

        module, name = self.options.module, self.options.layer
        if not (module and name):
            raise self.error("module or layer is missing", "module", hint="set both in python_param")
        if not _allowed.get():
            raise self.error(
                f'it would import and run the module "{module}"',
                "module",
                hint="if you trust that code, give --allow-python (load_net: allow_python=True)",
            )
        with self._blaming(f"loading {module}.{name}"), _as_under_pycaffe(self.node.origin.path.parent):
            self.instance = getattr(import_module(module), name)()
        self.instance.param_str, self.instance.blobs = self.options.param_str, BlobVec()
        self._tell_phase()
        self._bottoms = BlobVec(Blob(*shape) for shape in bottoms)
        by_name = {value.name: blob for value, blob in zip(self.node.bottoms, self._bottoms, strict=True)}
        self._tops = BlobVec(by_name.get(top.name) or Blob(0) for top in self.node.tops)  # in place, one blob
        self._call("setup", self._bottoms, self._tops)
        blobs = enumerate(self.instance.blobs)
        self._specs = [BlobSpec(f"blob{slot}", blob.shape, GivenValues(blob.data.copy())) for slot, blob in blobs]

    def _call(self, method: str, *arguments: object) -> None:
        with self._blaming(f"{self.options.layer}.{method}"):
            getattr(self.instance, method)(*arguments)

    @contextmanager
    def _blaming(self, activity: str) -> Iterator[None]:
        try:
            yield
        except CaffeReproError:
            raise
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            is_theirs = Path(frame.filename).is_file() and Path(frame.filename).parent != Path(__file__).parent
            hint = f"see {frame.filename}:{frame.lineno}" if is_theirs else None
            raise self.error(f"{activity} raised {type(error).__name__}: {error}", "module", hint) from error


@contextmanager
def _as_under_pycaffe(net_folder: Path) -> Iterator[None]:
    """For the length of an import, `import caffe` gives what a layer needs, and the net's folder is searched."""
    from caffe_repro.layers import host_blobs

    present, search_path = sys.modules.get("caffe"), sys.path[:]
    if getattr(present, "Layer", None) is not host_blobs.HostLayer:
        stand_in = sys.modules["caffe"] = ModuleType("caffe")
        vars(stand_in).update(Layer=host_blobs.HostLayer, TRAIN=host_blobs.TRAIN, TEST=host_blobs.TEST)
    sys.path += [str(Path.cwd()), str(net_folder.absolute())]
    invalidate_caches()
    try:
        yield
    finally:
        sys.path[:] = search_path
        del sys.modules["caffe"]
        if present:
            sys.modules["caffe"] = present
