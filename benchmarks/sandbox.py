"""`slipway up`, which installs the chart with helm, against the last release's, which applied manifests."""

import shutil
from functools import partial

from benchmarks.measuring import medians, show, whole_process
from tests.support.cases import ROOT
from tests.support.commands import other_python
from tests.support.release import SOURCE_FOLDERS, Release


def measure(scratch):
    def up(python, is_first):
        env = {"SLIPWAY_HOME": str(home := python.parents[1] / "home")}
        if is_first:
            shutil.rmtree(home, ignore_errors=True)
        try:
            return whole_process(python, "-m", "slipway.cli", "up", env=env)
        finally:
            whole_process(python, "-m", "slipway.cli", "down", env=env)

    # Each has an environment, since pods get no PYTHONPATH.
    pythons = [
        other_python(scratch / f"env-{root.name}", *(root / name for name in SOURCE_FOLDERS))
        for root in (ROOT, Release(scratch / "release", "02600d8").folder)
    ]
    for name, is_first, most_s in (("A first", True, 5), ("A later", False, 10)):
        ours, theirs = medians(*(partial(up, python, is_first) for python in pythons))
        detail = f"{ours.seconds / theirs.seconds:.2f} times: {ours.seconds:.1f} s against {theirs.seconds:.1f}"
        show(f"{name} start, s more than the release's", ours.seconds - theirs.seconds, detail, at_most=most_s)
