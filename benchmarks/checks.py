"""How long `preflight` and `inspect` take to refuse a large model, and how much memory `inspect` needs."""

import json
import shutil
import time

from benchmarks.measuring import show, whole_process
from tests.support.commands import program, run
from tests.support.large_models import LARGE, save_large_model


def measure(scratch):
    for name in LARGE:
        folder = save_large_model(scratch / "model", name)
        usage = whole_process(program("slipway-inspect"), folder)
        show(f"{name}: inspected in, MB", usage.peak_mb, at_most=1000)
        # The last thing that inspect tries is a forward pass, so a refusal takes at most as long as a pass.
        show(f"{name}: inspected in, s", usage.seconds, at_most=30)
        show(f"{name}: refused at preflight in, s", too_large(folder), at_most=3)
        shutil.rmtree(folder)


def too_large(folder):
    """The last refusal that preflight can come to, as a whole process."""
    started, conf = time.perf_counter(), json.dumps({"model_repo": str(folder)})
    done = run("slipway", "preflight", "-", "--json", stdin=conf, env={"SLIPWAY_GPU_MEMORY_GIB": "1"})
    assert json.loads(done.stdout)["errors"][0]["code"] == "too_large", done.stdout
    return time.perf_counter() - started
