"""`slipway up`, which installs the chart with helm, against the last release's, which applied manifests."""

import shutil
import sys
from functools import partial

from benchmarks.measuring import medians, show, whole_process
from tests.support.cases import ROOT
from tests.support.release import SOURCE_FOLDERS, Release


def measure(scratch):
    def up(root, is_first):
        home = scratch / f"{root.name}-home"
        env = {"SLIPWAY_HOME": str(home), "PYTHONPATH": ":".join(str(root / name) for name in SOURCE_FOLDERS)}
        if is_first:
            shutil.rmtree(home, ignore_errors=True)
        try:
            return whole_process(sys.executable, "-m", "slipway.cli", "up", env=env)
        finally:
            whole_process(sys.executable, "-m", "slipway.cli", "down", env=env)

    roots = ROOT, Release(scratch / "release", "02600d8").folder
    for name, is_first in (("A first", True), ("A later", False)):
        ours, theirs = medians(*(partial(up, root, is_first) for root in roots))
        detail = f"{ours.seconds / theirs.seconds:.2f} times: {ours.seconds:.1f} s against {theirs.seconds:.1f}"
        show(f"{name} start, seconds over the release's", ours.seconds - theirs.seconds, detail, at_most=10)
