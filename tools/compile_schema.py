"""Compiles caffe.proto to the descriptor that ships in the package, so that users need no protoc."""

import sys
from pathlib import Path

from grpc_tools import protoc

FOLDER = Path(__file__).parent.parent / "caffe_repro" / "proto"

if __name__ == "__main__":
    out = sys.argv[1] if len(sys.argv) > 1 else FOLDER / "caffe.desc"
    sys.exit(protoc.main(["protoc", f"--proto_path={FOLDER}", f"--descriptor_set_out={out}", "caffe.proto"]))
