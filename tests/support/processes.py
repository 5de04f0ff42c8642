"""Commands in processes of their own."""

import multiprocessing
import os
import resource
import signal
import socket
import subprocess
import sys
from pathlib import Path

import torch

from caffe_repro.cli import app

CAFFE_REPRO = ["-m", "caffe_repro.cli"]
ON_LOOPBACK = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def torchrun(processes, *arguments, program=CAFFE_REPRO, environment=ON_LOOPBACK):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = [f"--nproc-per-node={processes}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, *program, *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def limit_file_size():
    """Makes writes fail as on a full disk."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))


def start_command(*arguments, log="log.txt", before=None):
    """`caffe-repro ARGUMENTS` in a process of its own, forked from one that has already imported torch."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "caffe_repro.workflows.study.run", "caffe_repro.cli.training_display"])
    process = context.Process(target=_command, args=(Path.cwd(), list(map(str, arguments)), log, before))
    process.start()
    return process


def _command(folder, arguments, log, before):
    os.chdir(folder)
    torch.set_num_threads(1)
    with Path(log).open("a", buffering=1) as sys.stderr:
        sys.stdout = sys.stderr
        if before:
            before()
        try:
            app.run(app.main_app(), arguments)
        finally:
            sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
