"""Smaller things that scripts do, each of which depends on how Caffe keeps its blobs."""

import sys
from pathlib import Path

import caffe
import numpy as np
from caffe import layers as L
from caffe import params as P

out, random = {}, np.random.RandomState(0)


def build(spec, header="", phase=caffe.TRAIN):
    Path("spec.prototxt").write_text(header + str(spec.to_proto()))
    net = caffe.Net("spec.prototxt", phase)
    for blobs in net.params.values():
        for blob in blobs:
            blob.data[...] = 0.3 * random.randn(*blob.data.shape)
    return net


def given(*dims):
    return L.Input(shape={"dim": list(dims)})


def describe(case, net):
    out[case + "_layers"] = [f"{name} {net.layer_dict[name].type}" for name in net._layer_names]
    out[case + "_wiring"] = [f"{net.bottom_names[name]} {net.top_names[name]}" for name in net._layer_names]
    out[case + "_ends"] = [*net.inputs, "|", *net.outputs]
    out[case + "_loss_weights"] = list(net.blob_loss_weights.values())
    for name, blob in net.blobs.items():
        out[f"{case}_{name}_data"], out[f"{case}_{name}_diff"] = blob.data.copy(), blob.diff.copy()
    for name, blobs in net.params.items():
        out[f"{case}_{name}_param_diffs"] = np.concatenate([blob.diff.ravel() for blob in blobs])


# Shared and frozen weights, a weighted top that is also read, a stopped gradient and a branch with no loss.
n = caffe.NetSpec()
n.x, n.label = given(3, 4), given(3)
n.frozen = L.InnerProduct(n.x, num_output=4, param=[{"lr_mult": 0}, {"lr_mult": 0}])
n.a = L.InnerProduct(n.frozen, num_output=4, param={"name": "w"}, loss_weight=0.25)
n.b = L.InnerProduct(L.Sigmoid(n.a), num_output=4, param={"name": "w"})
n.product = L.Eltwise(n.b, n.a, operation=P.Eltwise.PROD, propagate_down=[True, False])
n.idle = L.InnerProduct(n.b, num_output=2)
n.silence = L.Silence(n.idle, ntop=0)
n.loss = L.SoftmaxWithLoss(n.product, n.label, loss_weight=2)
for case, header in (("plain", ""), ("forced", "force_backward: true\n")):
    net = build(n, header)
    net.forward(x=random.randn(3, 4), label=np.array([0, 1, 2]))
    net.blobs["label"].data[...] = 3  # a target class, chosen after the forward pass
    net.backward()
    describe(case, net)

# Constant DummyData as an input; a view of a view; batches of any length.
n = caffe.NetSpec()
n.data = L.DummyData(shape={"dim": [2, 3, 2, 2]})
n.flat = L.Flatten(n.data)
n.fc = L.InnerProduct(n.flat, num_output=2)
net = build(n)
net.blobs["data"].data[...] = random.randn(2, 3, 2, 2)
out["dummy"] = net.forward()["fc"].copy()
net.blobs["data"].data[0] = 1
out["through_a_view"] = net.forward(start="fc")["fc"].copy()
net, twin = caffe.Net("deploy.prototxt", "deploy.caffemodel", caffe.TEST), caffe.Net("deploy.prototxt", caffe.TEST)
twin.share_with(net)
net.params["fc7"][1].data[0] = 2
rows = random.randn(6, 3, 16, 16)
scores, diffs = twin.forward_backward_all(data=rows, prob=random.randn(6, 5))
out["all_scores"], out["all_diffs"] = scores["prob"], diffs["data"][:, 0, 0]
out["all_features"] = twin.forward_all(blobs=["fc6"], data=rows[:1])["fc6"]
out["diffs_are_not_shared"] = net.params["fc7"][0].diff.any()
net.save_hdf5("weights.hdf5")
loaded = caffe.Net("deploy.prototxt", caffe.TEST)
loaded.load_hdf5("weights.hdf5")
out["hdf5"] = loaded.params["fc7"][1].data.copy()

# Weights and bottoms that are changed between the two passes.
net.forward(data=rows[:4])
net.blobs["data"].data[...] *= 3
net.blobs["mixed"].data[...] += 1
for name in ("left", "fc7"):
    net.params[name][0].data[...] *= -2
out["late_edits"] = net.backward(prob=random.randn(4, 5))["data"][0, 0].copy()
out["late_conv1"], out["late_fc6"] = net.params["conv1"][0].diff.copy(), net.params["fc6"][0].diff[:, :9].copy()

# An LSTM carries its state from one pass to the next.
n = caffe.NetSpec()
n.x, n.cont = given(2, 1, 3), given(2, 1)
n.lstm = L.LSTM(n.x, n.cont, recurrent_param={"num_output": 2})
net = build(n, "force_backward: true\n")
for flags in ([[0], [1]], [[1], [1]]):
    out["lstm"] = net.forward(x=random.randn(2, 1, 3), cont=np.array(flags))["lstm"].copy()
out["lstm_diff"] = net.backward(lstm=np.ones((2, 1, 2)))["x"].copy()

# Python layers, trained from arrays in memory, with a callback.
Path("my_layers.py").write_text("""
import caffe
import numpy as np

class Noise(caffe.Layer):
    def setup(self, bottom, top):
        self.size = float(self.param_str)
    def reshape(self, bottom, top):
        top[0].reshape(2, 3)
    def forward(self, bottom, top):
        top[0].data[...] = self.size * self.source.randn(2, 3)
    def backward(self, top, propagate_down, bottom):
        pass

class Distance(caffe.Layer):
    def setup(self, bottom, top):
        self.blobs.add_blob(1)
        self.blobs.add_blob(1)
        self.blobs[0].data[...] = 1
    def reshape(self, bottom, top):
        top[0].reshape(1)
    def forward(self, bottom, top):
        self.gap = self.blobs[0].data * bottom[0].data - bottom[1].data
        top[0].data[...] = (self.gap ** 2).sum() / 2
        self.blobs[1].data[...] += 1
    def backward(self, top, propagate_down, bottom):
        self.blobs[0].diff[...] += (self.gap * bottom[0].data).sum()
        assert list(propagate_down) == [True, False]
        bottom[0].diff[...] = self.gap * self.blobs[0].data

class Positives(caffe.Layer):
    def setup(self, bottom, top):
        top[0].reshape(1, 3)
    def reshape(self, bottom, top):
        pass
    def forward(self, bottom, top):
        self.kept = bottom[0].data[:, 0] > 0
        top[0].reshape(int(self.kept.sum()), 3)
        top[0].data[...] = bottom[0].data[self.kept]
    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] = 0
        bottom[0].diff[self.kept] = top[0].diff
""")
sys.path.insert(0, str(Path.cwd()))
import my_layers  # noqa: E402

n = caffe.NetSpec()
n.data, n.label = L.MemoryData(batch_size=2, channels=1, height=2, width=2, ntop=2)
n.target = L.Python(module="my_layers", layer="Noise", param_str="0.5")
n.fc = L.InnerProduct(n.data, num_output=3, weight_filler={"value": 0.1})
n.loss = L.Python(n.fc, n.target, module="my_layers", layer="Distance", loss_weight=1)
build(n)
Path("adam.prototxt").write_text('net: "spec.prototxt" base_lr: 0.05 momentum: 0.9 lr_policy: "fixed" type: "SGD"')
solver, calls = caffe.AdamSolver("adam.prototxt"), []
solver.add_callback(lambda: calls.append(-1), lambda: calls.append(solver.net.params["fc"][1].diff[0]))
out["own_class"] = isinstance(solver.net.layers[1], my_layers.Noise)
solver.net.layers[1].source = random
samples, labels = np.float32(random.randn(6, 1, 2, 2)), np.arange(6, dtype=np.float32)
solver.net.set_input_arrays(samples, labels)
solver.step(4)
samples *= 2
solver.step(4)
describe("python", solver.net)
out["calls"], out["own_blobs"] = calls, [blob.data.copy() for blob in solver.net.params["loss"]]

# A Python layer that chooses its top's size as it runs, as those of R-CNN do.
n = caffe.NetSpec()
n.x = given(8, 3)
n.kept = L.Python(n.x, module="my_layers", layer="Positives")
n.loss = L.Reduction(L.InnerProduct(n.kept, num_output=2), operation=P.Reduction.SUMSQ, loss_weight=1)
net = build(n, "force_backward: true\n")
for _ in range(3):
    net.forward(x=random.randn(8, 3))
    net.backward()
describe("sized", net)

# Nets without names.
x = L.Input(shape=[{"dim": [1, 2, 4, 4]}])
left, right = L.Slice(L.ReLU(L.Convolution(x, kernel_size=[1, 3], num_output=2), in_place=True), ntop=2)
spec = caffe.to_proto(L.Deconvolution(right, convolution_param={"num_output": 1}, name="up"), L.TanH(left))
out["spec"] = np.frombuffer(spec.SerializeToString(), np.uint8)

# io.
for name in ("large", "grey", "alpha", "deep"):
    out["load_" + name] = caffe.io.load_image(name + ".png")[::5, ::5]
    out["load_as_grey_" + name] = caffe.io.load_image(name + ".png", color=False)[::5, ::5]
for channels in (1, 3, 4):
    picture = np.float32(255 * random.rand(11, 9, channels))
    for order in (0, 1, 3):
        for size in ((5, 3), (13, 14), (3, 11)):
            out[f"resize_{channels}_{order}_{size[0]}"] = caffe.io.resize_image(picture, size, order)
array = random.randn(2, 3, 4)
blob = caffe.io.array_to_blobproto(array, -array)
out["blob"] = np.frombuffer(blob.SerializeToString(), np.uint8)
blob.ParseFromString(blob.SerializeToString())
out["blob_diff"] = caffe.io.blobproto_to_array(blob, return_diff=True)
out["vector"] = caffe.io.blobprotovector_str_to_arraylist(caffe.io.arraylist_to_blobprotovector_str([array]))
legacy = caffe.proto.caffe_pb2.BlobProto(num=1, channels=2, height=3, width=4, data=range(24))
out["legacy"] = caffe.io.blobproto_to_array(legacy)
for kind in ("uint8", "float32"):
    datum = caffe.io.array_to_datum((50 * np.abs(array)).astype(kind), 7)
    out["datum_" + kind] = np.frombuffer(datum.SerializeToString(), np.uint8)
    out["from_datum_" + kind] = caffe.io.datum_to_array(datum)
np.savez("results.npz", **out)
