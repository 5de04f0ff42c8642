"""Where pycaffe keeps `caffe_pb2`."""

from caffe_repro.pycaffe.proto import caffe_pb2

__all__ = ["caffe_pb2"]
