"""What all of a pod's submissions share: the engine's threads, and the figures."""

import time
from collections import defaultdict
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar
from weakref import WeakSet

from slipway_predictor.http.admission import Admission, Turns
from slipway_predictor.http.metrics import Metrics
from slipway_predictor.http.tallies import Tallies

_Result = TypeVar("_Result")


class Workers:
    def __init__(self, at_once: int, queue: int) -> None:
        self.metrics, self.tallies, self.parser = Metrics(), Tallies(), ThreadPoolExecutor(1, "parse")
        self._at_once, self._queue, self._turns = at_once, queue, Turns(at_once)
        self._admissions, self._worked_s = WeakSet[Admission](), defaultdict[str, float](float)
        self.metrics.open.set_function(self._open)
        self.metrics.queued.set_function(lambda: max(0, self._open() - at_once))

    def new_queue(self) -> Admission:
        """Each submission has its own, so that no neighbour can fill it."""
        self._admissions.add(admission := Admission(self._at_once + self._queue))
        return admission

    def submit(self, submission: str, caller: Hashable, job: Callable[[], _Result]) -> Future[_Result]:
        def timed() -> _Result:
            started = time.monotonic()
            try:
                return job()
            finally:
                self._worked_s[submission] += (time.monotonic() - started) / self._at_once

        return self._turns.submit((submission, caller), timed)

    def worked_for_others_s(self, submission: str) -> float:
        return sum(seconds for name, seconds in list(self._worked_s.items()) if name != submission)

    def _open(self) -> int:
        return sum(admission.taken for admission in self._admissions.copy())
