"""Notes how each conversation fares on its side of a canary."""

import hashlib
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from slipway.serving.access import Tally
from slipway.serving.canary_evidence import Observation
from slipway.serving.feedback import CONVERSATION_BYTES
from slipway.serving.routing import Route
from slipway_gateway.routing_table import RoutingCache

_FIRST_CONVERSATIONS, _MORE_EACH_SECOND = 2000, 100
"""How many a pod follows. More would add little evidence, and would slow down reading it."""
_HUNG_S, _HUNG_TIMES = 20, 3
"""A request has hung once it has been open this long, and this many times as long as any that was answered."""

ObservationKey = tuple[int, int, int]
"""A canary, a conversation and a weight."""


@dataclass
class _Followed:
    """Of one canary."""

    since: float = field(default_factory=time.monotonic)
    conversations: set[int] = field(default_factory=set)
    slowest_s: float = 0


@dataclass(eq=False)
class Trial:
    """One request. It counts only for the submission that its conversation belongs to, wherever it is answered."""

    canary: int
    submission_id: str
    blank: Observation
    began: float = field(default_factory=time.monotonic)


class Canaries:
    def __init__(self, routing: RoutingCache) -> None:
        self._routing, self._open = routing, set[Trial]()
        self._followed: dict[int, _Followed] = {}
        self._unwritten: dict[ObservationKey, Observation] = {}

    def begin(self, route: Route, submission_id: str, affinity: bytes) -> Trial | None:
        if not (canary := route.canary):
            return None
        # Keyed, so that the ledger holds nothing from which a conversation or a user could be guessed.
        key = f"{canary.id} {self._routing.current.secret}".encode()[:64]
        conversation = int.from_bytes(hashlib.blake2b(affinity, key=key, digest_size=CONVERSATION_BYTES).digest())
        followed = self._followed.setdefault(canary.id, _Followed())
        if len(followed.conversations) < _FIRST_CONVERSATIONS + _MORE_EACH_SECOND * (time.monotonic() - followed.since):
            followed.conversations.add(conversation)
        if conversation not in followed.conversations:
            return None
        side = route.weights[canary.candidate], submission_id == canary.candidate
        self._open.add(trial := Trial(canary.id, submission_id, Observation(conversation, *side, datetime.now(UTC))))
        return trial

    def answered(self, trial: Trial, tally: Tally, seconds: float, *, is_stream: bool) -> None:
        """`seconds` are to its first byte."""
        if followed := self._followed.get(trial.canary):
            followed.slowest_s = max(followed.slowest_s, time.monotonic() - trial.began)
        token_s = seconds / max(tally.output_tokens, 1)
        times = {"first_byte_s": seconds} if is_stream else {"whole_s": seconds, "token_s": token_s}
        self.end(trial, answered=True, empty=tally.is_empty, cut_off=tally.is_cut_off, **times)

    def end(self, trial: Trial | None, **outcome: Any) -> None:
        """Only its first outcome counts. Without any, it counts for neither side."""
        if trial and trial in self._open:
            self._open.remove(trial)
            if outcome:
                self._note(trial, requests=1, **outcome)

    def take_unwritten(self) -> dict[ObservationKey, Observation]:
        running = {route.canary.id for route in self._routing.current.endpoints.values() if route.canary}
        self._followed = {canary: each for canary, each in self._followed.items() if canary in running}
        for trial in self._open:
            followed = self._followed.get(trial.canary)
            if followed and time.monotonic() - trial.began > max(_HUNG_S, _HUNG_TIMES * followed.slowest_s):
                self._note(trial, unanswered=True)
        taken, self._unwritten = self._unwritten, {}
        return taken

    def put_back(self, taken: dict[ObservationKey, Observation]) -> None:
        for key, observation in taken.items():
            self._add(key, observation)

    def _note(self, trial: Trial, **outcome: Any) -> None:
        self._add((trial.canary, trial.blank.conversation, trial.blank.weight), trial.blank._replace(**outcome))

    def _add(self, key: ObservationKey, observation: Observation) -> None:
        self._unwritten[key] = self._unwritten[key].merged(observation) if key in self._unwritten else observation
