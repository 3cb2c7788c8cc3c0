"""A component that exits is started again, as on Kubernetes."""

import subprocess

import psutil

from slipway_sandbox.processes import restarting
from tests.support.serving import eventually


def test_one_that_had_started_is_restarted_and_ends_with_its_wrapper(tmp_path):
    script = 'echo >> "$0"; [ "$(wc -l < "$0")" -ge 2 ] && exec sleep 60'
    with subprocess.Popen(restarting(["sh", "-c", script, runs := tmp_path / "runs"], first_run_s=0)) as wrapper:
        eventually(lambda: runs.exists() and len(runs.read_text()) == 2, 20, 0.05)
        [child] = psutil.Process(wrapper.pid).children()
        wrapper.terminate()
    assert not child.is_running()


def test_one_that_cannot_start_is_not():
    assert subprocess.run(restarting(["false"]), timeout=10).returncode == 1
