"""What all of a pod's submissions share: the turns at the engine, the thread that parses, and their metrics."""

from collections import defaultdict
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor

import prometheus_client as prometheus

from slipway.serving.service import QueueLimits
from slipway_predictor.http.queueing import Admission, Turn, Turns, too_busy
from slipway_predictor.http.tallies import Tallies

_SECONDS = (*prometheus.Histogram.DEFAULT_BUCKETS[:-1], 30, 60)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        self.requests = prometheus.Counter(
            "slipway_requests", "Requests to the model, by status.", ["status"], registry=registry
        )
        for status in (200, 429, 500):  # A rate over a series that appears with its first error would miss that error.
            self.requests.labels(status)
        self.open = prometheus.Gauge("slipway_requests_open", "Instances, running or queued.", registry=registry)
        self.queued = prometheus.Gauge("slipway_requests_queued", "Instances that wait for others.", registry=registry)
        self.input_tokens = prometheus.Counter("slipway_input_tokens", "Tokens of prompts.", registry=registry)
        self.output_tokens = prometheus.Counter(
            "slipway_output_tokens", "Tokens of replies that were chosen.", registry=registry
        )
        self.seconds = prometheus.Histogram(
            "slipway_request_seconds", "Time to a whole answer, queue included.", registry=registry, buckets=_SECONDS
        )
        self.first_token_seconds = prometheus.Histogram(
            "slipway_time_to_first_token_seconds",
            "Time to the first token, queue included.",
            registry=registry,
            buckets=_SECONDS,
        )


class Workers:
    def __init__(self, at_once: int, limits: QueueLimits) -> None:
        self.metrics, self.tallies, self.parser = Metrics(), Tallies(), ThreadPoolExecutor(1, "parse")
        self._at_once, self._limits, self.turns = at_once, limits, Turns(at_once)
        self._worked_s = defaultdict[str, float](float)
        self.metrics.open.set_function(lambda: self.turns.open)
        self.metrics.queued.set_function(lambda: max(0, self.turns.open - max(1, self.turns.running)))

    def new_admission(self) -> Admission:
        """Each submission has its own, so that no neighbour can fill it."""
        return Admission(self._at_once + self._limits.places)

    def check_wait(self, caller: Hashable) -> None:
        if self.turns.open_for(caller) < self._limits.always_admitted:
            return
        if (wait_s := self.turns.wait_s(caller)) > (most_s := self._limits.wait_s):
            raise too_busy(
                f"The queue is full: it would wait {wait_s:.0f} s, and may wait {most_s:g}. Try again shortly."
            )

    def leave(self, submission: str, turn: Turn) -> None:
        self._worked_s[submission] += self.turns.leave(turn) / self._at_once

    def worked_for_others_s(self, submission: str) -> float:
        return sum(seconds for name, seconds in list(self._worked_s.items()) if name != submission)
