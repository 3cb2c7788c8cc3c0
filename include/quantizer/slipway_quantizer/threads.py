"""How many threads share the work."""

import os

from slipway.planning.builds.estimates import MOST_LANES


def cores() -> int:
    """A pod sees all of its node's cores, so it is told its share in OMP_NUM_THREADS."""
    if (share := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        return max(1, int(share))
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def lanes() -> int:
    """How many tensors or files are read at once, and how many are hashed and written. One core is left to compute."""
    return min(max(1, cores() - 1), MOST_LANES)
