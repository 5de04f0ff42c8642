"""Lets `import caffe`, in a script's other modules and in its Python layers, give this package."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

_PACKAGE = "caffe_repro.pycaffe"
_PUBLIC = ("", ".io", ".classifier", ".net_spec", ".proto", ".proto.caffe_pb2")


def _aliases() -> dict[str, ModuleType]:
    return {f"caffe{name}": sys.modules[_PACKAGE + name] for name in _PUBLIC}


class _Finder(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name == "caffe" else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules.update(_aliases())  # an import gives whatever stands there afterwards


def answer_to_caffe() -> None:
    """As a last resort: where real Caffe is installed, `import caffe` still finds that."""
    sys.meta_path.append(_Finder())


@contextmanager
def standing_in_for_caffe() -> Iterator[None]:
    """Even where real Caffe is installed."""
    aliases = _aliases()
    present = {name: sys.modules[name] for name in aliases if name in sys.modules}
    sys.modules.update(aliases)
    try:
        yield
    finally:
        for name in aliases:
            sys.modules.pop(name, None)
        sys.modules.update(present)
