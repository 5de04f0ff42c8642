"""One timed contestant per process: `contestants.py NAME SETTINGS_JSON` prints its result as JSON.

Real Caffe and OpenCV 4 run this file in their own interpreters, so it stays valid Python 3.6 and imports late.
Each contestant is a generator that sets up and then yields a function that does one step and waits for it.
"""

import json
import statistics
import sys
import time
from types import SimpleNamespace

import numpy as np

STEPS_PER_GPU_READING = 20  # the host waits only after this many, as it would in real use


def images(s):
    return np.random.RandomState(0).normal(0, 60, (s.batch, 3, s.crop, s.crop)).astype(np.float32)


def repeated(s, step):
    import torch

    def steps():
        for _ in range(s.steps):
            step()
        if s.device == "cuda":
            torch.cuda.synchronize()

    return steps


def ours_infer(s):
    import torch

    import caffe_repro

    net = caffe_repro.load_net(s.deploy, s.weights, device=s.device, precision=s.precision)
    batch = torch.from_numpy(images(s)).to(s.device)
    with torch.no_grad():
        yield repeated(s, lambda: net(batch))


def ours_train(s):
    """The whole solver step: loading from the LMDB, augmentation, both passes, clipping and the update."""
    from dataclasses import replace
    from pathlib import Path

    import torch

    from caffe_repro.fast.world import joined_world
    from caffe_repro.solver.assembly import open_solver
    from caffe_repro.solver.job import TrainOptions, read_job

    options = TrainOptions(batch_size=s.batch, precision=s.precision, out=Path(s.folder), max_iter=1, lr=1e-4)
    job = replace(read_job(Path(s.net), options), tests=[])
    job.settings.ClearField("plateau")
    with joined_world(s.device) as world, open_solver(job, world) as solver:
        if s.synthetic:  # one batch over and over, as the peers have
            (feed,) = solver.training.streams.feeds
            batch = feed.request(range(s.batch))()
            feed.request = lambda numbers: lambda: batch

        def steps():
            solver.step(s.steps)
            if s.device == "cuda":
                torch.cuda.synchronize()

        yield steps


def torchvision(s):
    import torch
    import torchvision

    torch.backends.cudnn.benchmark = True
    model = getattr(torchvision.models, s.name)().to(s.device, memory_format=torch.channels_last).train(s.training)
    model.avgpool = torch.nn.Identity()
    batch = torch.from_numpy(images(s) / 60).to(s.device, memory_format=torch.channels_last)
    if s.precision == "bf16" and not s.training:
        model, batch = model.bfloat16(), batch.bfloat16()
    run = torch.compile(model, mode=s.compile) if s.compile else model
    labels = torch.zeros(s.batch, dtype=torch.long, device=s.device)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, 0.9, weight_decay=5e-4, fused=True) if s.training else None

    def train():
        optimizer.zero_grad()
        with torch.autocast(s.device, torch.bfloat16, enabled=s.precision == "bf16"):
            loss = torch.nn.functional.cross_entropy(run(batch), labels)
        loss.backward()
        optimizer.step()

    with torch.set_grad_enabled(s.training):
        yield repeated(s, train if s.training else lambda: run(batch))


def jax(s):
    import jax
    import jax.numpy as jnp

    random, dtype = np.random.RandomState(0), jnp.bfloat16 if s.precision == "bf16" else jnp.float32
    shapes = [shape[2:] + shape[1::-1] for shape in s.weight_shapes]  # inputs, then outputs, come last
    params = [(jnp.asarray(random.normal(0, 0.02, shape), "float32"), jnp.zeros(shape[-1])) for shape in shapes]
    batch = jnp.asarray(images(s).transpose(0, 2, 3, 1) / 60, dtype)

    def scores(params, x):
        for index, (weight, bias) in enumerate(jax.tree.map(lambda p: p.astype(dtype), params)):
            if weight.ndim == 4:
                x = jax.lax.conv_general_dilated(x, weight, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
            else:
                x = x.reshape(len(x), -1) @ weight
            x = x + bias if index == len(params) - 1 else jax.nn.relu(x + bias)
            if index in s.pooled:
                x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
        return x.astype("float32")

    def update(state, x):
        params, velocity = state
        diffs = jax.grad(lambda p: -jax.nn.log_softmax(scores(p, x))[:, 0].mean())(params)
        velocity = jax.tree.map(lambda v, g, p: 0.9 * v + 1e-4 * (g + 5e-4 * p), velocity, diffs, params)
        return jax.tree.map(jnp.subtract, params, velocity), velocity

    train, infer = jax.jit(update, donate_argnums=0), jax.jit(scores)
    state = (params, jax.tree.map(jnp.zeros_like, params))
    frozen = None if s.training else jax.tree.map(lambda p: p.astype(dtype), params)

    def steps():
        nonlocal state
        for _ in range(s.steps):
            state = train(state, batch) if s.training else infer(frozen, batch)
        jax.block_until_ready(state)

    yield steps


def onnxruntime(s):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = s.cores
    session, inputs = onnxruntime.InferenceSession(s.onnx, options), {"data": images(s)}
    yield lambda: session.run(None, inputs)


def opencv(s):
    import cv2

    net, batch = cv2.dnn.readNetFromCaffe(s.deploy, s.weights), images(s)
    yield lambda: (net.setInput(batch), net.forward())


def caffe(s):
    import caffe

    if s.training:
        solver = caffe.get_solver(s.solver)
        yield lambda: solver.step(1)
    else:
        net, batch = caffe.Net(s.deploy, s.weights, caffe.TEST), images(s)
        net.blobs["data"].reshape(*batch.shape)
        yield lambda: net.forward(data=batch)


def profile(s, steps):
    import torch

    on_gpu = s.device == "cuda"
    activity = torch.profiler.ProfilerActivity.CUDA if on_gpu else torch.profiler.ProfilerActivity.CPU
    with torch.profiler.profile(activities=[activity]) as profiler:
        steps()
    times = {e.key: e.self_device_time_total if on_gpu else e.self_cpu_time_total for e in profiler.key_averages()}
    return sorted(((name, t / 1e3 / s.steps) for name, t in times.items()), key=lambda row: -row[1])[:14]


def main(name, settings):
    s = SimpleNamespace(**json.loads(settings))
    started, s.steps = time.perf_counter(), 1
    contestant = globals()[name](s)
    steps = next(contestant)
    steps()
    result = {"first_step_seconds": time.perf_counter() - started}
    s.steps = STEPS_PER_GPU_READING if s.device == "cuda" else 1
    steps()
    if s.device == "cuda" and "torch" in sys.modules:
        sys.modules["torch"].cuda.reset_peak_memory_stats()  # tuning tries workspaces that are never used again
    seconds = []
    for _ in range(s.readings):
        started = time.perf_counter()
        steps()
        seconds.append((time.perf_counter() - started) / s.steps)
    result["seconds"] = statistics.median(seconds)
    if s.device == "cuda" and "torch" in sys.modules:
        result["peak_bytes"] = sys.modules["torch"].cuda.max_memory_allocated()
    if s.profile:
        result["profile"] = profile(s, steps)
    contestant.close()
    print(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
