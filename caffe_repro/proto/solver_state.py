"""Solverstate files, binary and HDF5."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from caffe_repro.proto import blobs, hdf5, schema, wire
from caffe_repro.proto.blobs import Floats
from caffe_repro.proto.schema import Message

_HISTORY = schema.SolverState.HISTORY_FIELD_NUMBER


@dataclass(frozen=True)
class StoredState:
    header: Message  # a SolverState without its history
    history: Sequence[Floats]


def read_state(path: Path, with_history: bool = True) -> StoredState:
    if path.suffix == ".h5":
        return _read_hdf5(path, with_history)
    with blobs.open_binary(path, "solverstate") as binary:
        parts = list(binary.fields())
        header = schema.SolverState.FromString(b"".join(binary.whole(p) for p in parts if p.number != _HISTORY))
        if not header.HasField("iter"):
            raise wire.WireError
        history = [part for part in parts if with_history and part.number == _HISTORY]
        return StoredState(header, [binary.blob(part).values for part in history])


def write_state(path: Path, state: StoredState) -> None:
    if path.suffix == ".h5":
        _write_hdf5(path, state)
        return
    chunks: list[wire.Chunk] = [state.header.SerializeToString()]
    for values in state.history:
        chunks += wire.delimited(_HISTORY, blobs.encode(values))
    blobs.write_message(path, chunks)


def _read_hdf5(path: Path, with_history: bool) -> StoredState:
    with hdf5.reading(path, "solverstate") as file:
        header = schema.SolverState(iter=int(file["iter"][0]), current_step=int(file["current_step"][0]))
        if "learned_net" in file:
            header.learned_net = file["learned_net"][()].decode(errors="replace")
        if "run" in file:
            header.run.ParseFromString(file["run"][()].tobytes())
        history = sorted(hdf5.arrays_under(file["history"]) if with_history else [], key=lambda item: int(item[0]))
        return StoredState(header, [values for _, values in history])


def _write_hdf5(path: Path, state: StoredState) -> None:
    with hdf5.writing(path) as file:
        file["iter"] = np.array([state.header.iter], np.int32)
        file["current_step"] = np.array([state.header.current_step], np.int32)
        name = state.header.learned_net.encode()
        file["learned_net"] = np.array(name, f"S{len(name) + 1}")  # Caffe needs the closing NUL
        file["run"] = np.frombuffer(state.header.run.SerializeToString(), np.uint8)
        history = file.create_group("history")
        for index, values in enumerate(state.history):
            history[str(index)] = values
