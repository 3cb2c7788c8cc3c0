"""What the gateway counts for each side of a canary."""

import math
from collections import Counter
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple, Self

_BUCKETS_PER_DOUBLING = 4
_QUICKEST_S = 0.001


def bucket_of(seconds: float) -> int:
    return math.ceil(_BUCKETS_PER_DOUBLING * math.log2(max(seconds / _QUICKEST_S, 1)))


def seconds_of(bucket: int) -> float:
    """Its upper end."""
    return float(_QUICKEST_S * 2 ** (bucket / _BUCKETS_PER_DOUBLING))


@dataclass
class Counts:
    requests: int = 0
    failed: int = 0
    empty: int = 0
    cut_off: int = 0
    latencies: Counter[int] = field(default_factory=Counter)
    """The times to the first byte of those that were answered, by bucket."""
    rated: int = 0
    disliked: int = 0

    def __iadd__(self, other: "Counts") -> Self:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)
        return self

    def latency_s(self, share: float) -> float | None:
        """That share of the answers began within this time."""
        left = share * self.latencies.total()
        for bucket, count in sorted(self.latencies.items()):
            if (left := left - count) <= 0:
                return seconds_of(bucket)
        return None

    def slower_than(self, seconds: float) -> int:
        return sum(count for bucket, count in self.latencies.items() if bucket > bucket_of(seconds))


class Observation(NamedTuple):
    at: datetime
    is_candidate: bool
    counts: Counts
