"""Changes an image to excite a layer over several sizes, then takes saliency maps, plain and guided."""

import caffe
import numpy as np

out = {}
net = caffe.Net("deploy.prototxt", "deploy.caffemodel", caffe.TEST)
random, source = np.random.RandomState(0), net.blobs["data"]
for end, height, width in (("mixed", 10, 13), ("pool1", 20, 18), ("right", 12, 12)):
    source.reshape(1, 3, height, width)
    source.data[0] = random.randn(3, height, width)
    for _ in range(5):
        net.forward(end=end)
        net.blobs[end].diff[:] = net.blobs[end].data
        net.backward(start=end)
        gradient = source.diff[0]
        source.data[:] += 0.1 * gradient / np.abs(gradient).mean()
    out["dream_" + end] = source.data.copy()

source.reshape(1, 3, 16, 16)
net.clear_param_diffs()
net.forward(data=random.randn(1, 3, 16, 16))
for label in (1, 3):  # twice from one forward pass
    out[f"saliency{label}"] = net.backward(prob=np.eye(5)[[label]])["data"].copy()
out["summed_over_both"] = net.params["conv1"][0].diff.copy()

net.blobs["fc7"].diff[...] = np.eye(5)[2]
names = list(net._layer_names)
for index in range(names.index("fc7"), 0, -1):
    if net.layers[index].type == "ReLU":
        diff = net.blobs[net.top_names[names[index]][0]].diff
        diff[diff < 0] = 0
    net.backward(start=names[index], end=names[index])
out["guided"] = source.diff.copy()
net.blobs["fc6"].data[0, :4] = 0  # the ReLU goes by its blob as it is now
out["muted"] = net.backward(start="fc7", end="conv1")["data"].copy()
np.savez("results.npz", **out)
