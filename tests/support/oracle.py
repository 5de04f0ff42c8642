"""Real Caffe, always in a subprocess because it aborts on any error."""

import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import numpy as np

RECORDED = Path(__file__).parent.parent / "recorded"


@dataclass(frozen=True)
class Caffe:
    python: Path
    scratch: Path

    def _run(self, command):
        environment = {**os.environ, "GLOG_minloglevel": "0", "OPENBLAS_NUM_THREADS": "1"}
        done = subprocess.run(
            list(map(str, command)), cwd=self.scratch, env=environment, capture_output=True, text=True, errors="replace"
        )
        if done.returncode:
            print(done.stderr[-4000:], file=sys.stderr)
        done.check_returncode()
        return done

    def tool(self, name, *arguments):
        """Runs `caffe`, `convert_imageset` and the like in the test's folder, and returns the log."""
        return self._run([self.python.with_name(name), *arguments]).stderr

    def script(self, source):
        """Runs Python 3.6 source with `caffe` and `np` imported, and returns the arrays that it puts in `out`."""
        program = f"import caffe, numpy as np\nout = {{}}\n{textwrap.dedent(source)}\nnp.savez('oracle.npz', **out)"
        self._run([self.python, "-c", program])
        with np.load(self.scratch / "oracle.npz") as arrays:
            return dict(arrays)


def relative_error(ours, theirs):
    """The largest difference, relative to the reference's largest value."""
    ours = ours.detach().cpu().numpy() if hasattr(ours, "detach") else np.asarray(ours)
    theirs = theirs.detach().cpu().numpy() if hasattr(theirs, "detach") else np.asarray(theirs)
    assert ours.shape == theirs.shape
    return float(np.abs(ours.astype(float) - theirs).max(initial=0) / (np.abs(theirs).max(initial=0) or 1))
