"""Timing whole processes, and printing figures against their targets."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

WORK = Path(__file__).parents[1] / ".benchmarks"

# A child's peak memory starts from its parent's, so a small process stands between.
_LAUNCHER = """
import json, resource, subprocess, sys, time
started = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=sys.stderr, check=True)
print(json.dumps([time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e6]))
"""


class Usage(NamedTuple):
    seconds: float
    peak_mb: float


def whole_process(*command, env=None):
    launch = [sys.executable, "-S", "-c", _LAUNCHER, *map(str, command)]
    done = subprocess.run(launch, capture_output=True, text=True, env=os.environ | (env or {}))
    if done.returncode:
        raise RuntimeError(done.stderr[-3000:])
    return Usage(*json.loads(done.stdout))


def timed(action):
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def show(name, value, detail="", *, at_least=None, at_most=None):
    verdict = ""
    if at_least is not None:
        verdict = f"target at least {at_least:g}: {'met' if value >= at_least else 'MISSED'}"
    elif at_most is not None:
        verdict = f"target at most {at_most:g}: {'met' if value <= at_most else 'MISSED'}"
    print(f"{name:<58} {value:8.2f}  {verdict:<28} {detail}".rstrip(), flush=True)
