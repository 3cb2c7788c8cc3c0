"""Timing whole processes, and printing figures against their targets."""

import json
import os
import shutil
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
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(json.dumps([time.perf_counter() - started, used.ru_maxrss * 1024 / 1e6, used.ru_utime]))
"""


class Usage(NamedTuple):
    seconds: float
    peak_mb: float
    own_cpu_s: float
    """Without the kernel's, which depends on whether the files fit in memory."""


def whole_process(*command, env=None):
    launch = [sys.executable, "-S", "-c", _LAUNCHER, *map(str, command)]
    done = subprocess.run(launch, capture_output=True, text=True, env=os.environ | (env or {}))
    if done.returncode:
        raise RuntimeError(done.stderr[-3000:])
    return Usage(*json.loads(done.stdout))


def afresh(out, *command):
    """A command that writes the folder `out`."""
    shutil.rmtree(out, ignore_errors=True)
    os.sync()  # The last run's writing must not slow this one.
    return whole_process(*command)


def medians(*runs, count=3):
    """Of `count` rounds in which they take turns, so that a slow spell of the machine hits them all."""
    rounds = [[run() for run in runs] for _ in range(count)]
    return [sorted(each)[count // 2] for each in zip(*rounds, strict=True)]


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
