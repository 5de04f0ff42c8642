import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool

from caffe_repro.proto import schema

ADDED_AFTER_1_0 = {
    "PoolingParameter.round_mode",
    "SolverParameter.weights",
    "LayerParameter.swish_param",
    "LayerParameter.clip_param",
}


def facts(descriptor):
    """Everything about each field that decides how a file is read."""
    return {
        f"{message.name}.{field.name}": repr(
            (
                field.number,
                field.type,
                (field.is_repeated, field.is_required, field.is_packed),
                field.default_value,
                field.message_type and field.message_type.full_name,
                field.enum_type and sorted((value.name, value.number) for value in field.enum_type.values),
            )
        )
        for message in descriptor.message_types_by_name.values()
        for field in message.fields
    }


def test_every_field_is_real_caffes(from_caffe):
    def real(caffe):
        stored = caffe.script('out["proto"] = np.frombuffer(caffe.proto.caffe_pb2.DESCRIPTOR.serialized_pb, np.uint8)')
        pool = descriptor_pool.DescriptorPool()
        pool.Add(descriptor_pb2.FileDescriptorProto.FromString(stored["proto"].tobytes()))
        return {"facts": np.array(list(facts(pool.FindFileContainingSymbol("caffe.Datum")).items()))}

    theirs, ours = dict(from_caffe("schema", real)["facts"].tolist()), facts(schema.DESCRIPTOR)
    assert len(theirs) > 400
    assert {name: ours.get(name) for name in theirs} == theirs

    their_messages = {name.partition(".")[0] for name in theirs}
    extras = {name for name in ours.keys() - theirs if name.partition(".")[0] in their_messages}
    low_numbers = {name for name in extras if schema.DESCRIPTOR.pool.FindFieldByName(f"caffe.{name}").number <= 1000}
    assert low_numbers == ADDED_AFTER_1_0


def test_the_compiled_schema_is_current():
    pytest.importorskip("grpc_tools")
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, root / "tools/compile_schema.py", "fresh.desc"], check=True)
    assert Path("fresh.desc").read_bytes() == (root / "caffe_repro/proto/caffe.desc").read_bytes()
