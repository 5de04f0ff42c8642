"""Edits filters in place, then casts the inner products as convolutions to get a map of scores."""

import caffe
import numpy as np
from caffe.proto import caffe_pb2
from google.protobuf import text_format

out = {}
net = caffe.Net("deploy.prototxt", "deploy.caffemodel", caffe.TEST)
image = np.random.RandomState(0).randn(1, 3, 22, 26)
net.blobs["data"].data[...] = image[:, :, :16, :16]
response = net.blobs["conv1"].data  # a view, kept across passes
net.forward()
out["before"] = response[0, :2].copy()

net.params["conv1"][0].data[0] = np.array([[-1, -2, -1], [0, 0, 0], [1, 2, 1]])
net.params["conv1"][1].data[1] += 1
net.forward()
out["after"] = response[0, :2].copy()
net.blobs["pool1"].data[:, 2] = 0
out["ablated"] = net.forward(start="left")["prob"].copy()

model = caffe_pb2.NetParameter()
with open("deploy.prototxt") as file:  # noqa: PTH123
    text_format.Merge(file.read(), model)
kernels = {"fc6": net.blobs["mixed"].width, "fc7": 1}
for layer in model.layer:
    if layer.name in kernels:
        layer.convolution_param.num_output = layer.inner_product_param.num_output
        layer.convolution_param.kernel_size.append(kernels[layer.name])
        layer.ClearField("inner_product_param")
        layer.name, layer.type = layer.name + "-conv", "Convolution"
with open("full_conv.prototxt", "w") as file:  # noqa: PTH123
    file.write(str(model))

net.save("edited.caffemodel")
full_conv = caffe.Net("full_conv.prototxt", caffe.TEST, weights="edited.caffemodel")
for name in kernels:
    full_conv.params[name + "-conv"][0].data.flat = net.params[name][0].data.flat
    full_conv.params[name + "-conv"][1].data[...] = net.params[name][1].data
full_conv.save("full_conv.caffemodel")

reloaded = caffe.Net("full_conv.prototxt", caffe.TEST)
reloaded.copy_from("full_conv.caffemodel")
reloaded.blobs["data"].reshape(*image.shape)
reloaded.reshape()
out["shape"] = list(reloaded.blobs["prob"].shape)
out["map"] = reloaded.forward(data=image)["prob"]
np.savez("results.npz", **out)
