"""Writes a net with a new last layer and a solver, and trains it step by step."""

from pathlib import Path

import caffe
import numpy as np
from caffe import layers as L
from caffe import params as P
from caffe.proto import caffe_pb2


def write_net(path, source, batch_size):
    n = caffe.NetSpec()
    transform = {"mean_value": [120], "scale": 0.02}
    n.data, n.label = L.Data(
        source=source, backend=P.Data.LMDB, batch_size=batch_size, transform_param=transform, ntop=2
    )
    n.conv1 = L.Convolution(n.data, num_output=3, kernel_size=3, param=[{"lr_mult": 0.1}, {"lr_mult": 0}])
    n.bn1 = L.BatchNorm(n.conv1, in_place=True)
    n.scale1 = L.Scale(n.bn1, bias_term=True, in_place=True)
    n.tanh1 = L.TanH(n.scale1, in_place=True)
    n.pool1 = L.Pooling(n.tanh1, pool=P.Pooling.AVE, kernel_size=4, stride=4)
    n.fc_new = L.InnerProduct(n.pool1, num_output=4)
    n.loss = L.SoftmaxWithLoss(n.fc_new, n.label)
    n.accuracy = L.Accuracy(n.fc_new, n.label)
    Path(path).write_text(str(n.to_proto()))


write_net("train.prototxt", "train_lmdb", 6)
write_net("val.prototxt", "val_lmdb", 4)
settings = caffe_pb2.SolverParameter(train_net="train.prototxt", test_interval=5, snapshot=10, snapshot_prefix="tuned")
settings.test_net.append("val.prototxt")
settings.test_iter.append(2)
settings.base_lr, settings.momentum, settings.weight_decay, settings.iter_size = 0.01, 0.9, 0.004, 2
settings.lr_policy, settings.gamma, settings.stepsize = "step", 0.5, 8
settings.solver_mode = caffe_pb2.SolverParameter.GPU
Path("tune.prototxt").write_text(str(settings))

solver = caffe.get_solver("tune.prototxt")
solver.net.copy_from("initial.caffemodel")
weights = solver.net.params["fc_new"][0].data
weights[...] = 0.1 * np.random.RandomState(0).randn(*weights.shape)
out = {"loss": [], "test_labels": [], "scores": []}
mask = np.abs(weights) > 0.02
for iteration in range(20):
    solver.step(1)
    if iteration == 14:
        solver.net.forward()  # the solver goes on after this batch
    weights *= mask  # pruning, through a view
    out["loss"].append(float(solver.net.blobs["loss"].data))
    solver.test_nets[0].forward(start=None if iteration % 2 else "conv1")
    out["test_labels"].append(solver.test_nets[0].blobs["label"].data.copy())
    out["scores"].append(solver.test_nets[0].blobs["fc_new"].data.copy())
out["step_taken"] = solver.net.params["conv1"][0].diff.copy()
out["pool1_diff"] = solver.net.blobs["pool1"].diff.copy()
out["statistics"] = solver.net.params["bn1"][1].data.copy()
out["iteration"] = solver.iter
out["snapshot"] = caffe.Net("val.prototxt", "tuned_iter_20.caffemodel", caffe.TEST).params["fc_new"][0].data.copy()

second = caffe.SGDSolver("tune.prototxt")
second.restore("tuned_iter_10.solverstate")  # at the end of an epoch, where Caffe too goes on from the right record
second.step(3)
out["resumed"] = second.net.params["fc_new"][0].data.copy()
np.savez("results.npz", **out)
