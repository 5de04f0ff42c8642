"""The wire-format shortcut against protobuf's own parser."""

from pathlib import Path

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from caffe_repro import CaffeReproError
from caffe_repro.proto import blobs, schema
from caffe_repro.proto.weights import LayerToSave, read_weights, write_weights

ARRAYS = arrays(np.float32, array_shapes(min_dims=0, min_side=0, max_side=6), elements=st.floats(-9, 9, width=32))
LAYERS = st.lists(
    st.tuples(st.text(max_size=5), st.lists(ARRAYS, max_size=3)),
    min_size=1,
    max_size=3,
    unique_by=lambda layer: layer[0],
)


def as_message(layers):
    return schema.NetParameter(
        name="net",
        layer=[
            {"name": name, "blobs": [{"shape": {"dim": array.shape}, "data": array.ravel()} for array in values]}
            for name, values in layers
        ],
    )


@given(LAYERS)
def test_we_and_protobuf_read_each_other(layers):
    write_weights("ours", "net", [LayerToSave(schema.LayerParameter(name=n), v, [True] * len(v)) for n, v in layers])
    assert schema.NetParameter.FromString(Path("ours").read_bytes()) == as_message(layers)

    Path("theirs").write_bytes(as_message(layers).SerializeToString())
    read = [(layer.name, [blob.values for blob in layer.blobs]) for layer in read_weights("theirs").layers]
    assert as_message(read) == as_message(layers)


def test_rare_encodings_of_values():
    shape = schema.BlobProto(shape={"dim": [2]}).SerializeToString()
    one, two = np.float32(1).tobytes(), np.float32(2).tobytes()
    doubles = schema.BlobProto(data=[7, 7], double_data=[1, 2]).SerializeToString()
    for encoding in (b"\x2d" + one + b"\x2d" + two, b"\x2a\x04" + one + b"\x2a\x04" + two, doubles):
        Path("blob").write_bytes(shape + encoding)
        assert blobs.read_blob_file("blob").tolist() == [1, 2]


@given(st.integers(0, 70), st.integers(0, 70), st.binary(max_size=3))
def test_damaged_bytes_give_protobufs_reading_or_an_error(start, length, inserted):
    whole = as_message([("a", [np.ones((2, 3), np.float32)]), ("b", [np.ones(2, np.float32)])]).SerializeToString()
    damaged = whole[:start] + inserted + whole[start + length :]
    Path("damaged").write_bytes(damaged)
    try:
        ours = [blob.values.tobytes() for layer in read_weights("damaged").layers for blob in layer.blobs]
    except CaffeReproError as error:
        message = str(error)
    else:
        # Layer definitions are not read, so damage that is confined to them may pass.
        message = "damaged" if all(values in damaged for values in ours) else "values were invented"
    assert message.startswith("damaged")
