"""What a shared service is, and which submissions fit on it."""

from dataclasses import replace
from typing import Self

from slipway.core.frozen import Frozen
from slipway.planning.plan import ADAPTERS_AT_ONCE, Plan, Size
from slipway.planning.sizing import GIB, size_service
from slipway.settings import Settings

_MEMBER_BYTES = GIB // 8
"""For a tokenizer and the processes that run templates and schemas, which members share where they can."""
_SLACK_BYTES = GIB
"""So that a variant with a few more candidates than the first still fits."""


class Pool(Frozen):
    """It is made for its first submission, and never changes. It holds none of a submitter's text."""

    model_uri: str
    reward_uri: str | None
    window: int
    candidates: int
    adapter_rank: int
    """The highest that it takes. 0 if it takes no adapters."""
    room: int
    largest_member: Size
    size: Size

    @classmethod
    def of(cls, plan: Plan, model_uri: str, reward_uri: str | None, settings: Settings) -> Self:
        alone, model, room = size_service(plan, settings), plan.build("model"), settings.shared_room
        largest = replace(alone, memory_bytes=alone.memory_bytes + _SLACK_BYTES)
        # Each rank holds whole copies, and reads one more before it drops the oldest.
        in_memory = max(1, alone.gpus) * (_in_memory(room, alone.gpus) + 1) * model.adapter_bytes
        return cls(
            model_uri=model_uri,
            reward_uri=reward_uri,
            window=plan.submission.generation_params.window,
            candidates=plan.submission.generation_params.candidates,
            adapter_rank=model.adapter_rank,
            room=room,
            largest_member=largest,
            size=replace(
                largest,
                memory_bytes=largest.memory_bytes + room * _MEMBER_BYTES + in_memory,
                scratch_bytes=largest.scratch_bytes + 2 * room * model.adapter_bytes,  # They are stored in 32 bits.
            ),
        )

    @property
    def adapters_in_memory(self) -> int:
        """How many vLLM keeps in host memory. It reads any other from the pod's disk when that is called."""
        return _in_memory(self.room, self.size.gpus)

    def takes(self, other: Self) -> bool:
        """Whether the submission that `other` would be made for fits here."""
        mine, theirs = self.largest_member, other.largest_member
        return (
            (self.model_uri, self.reward_uri, self.adapter_rank)
            == (other.model_uri, other.reward_uri, other.adapter_rank)
            and other.window <= self.window
            and theirs.gpus <= mine.gpus
            and theirs.memory_bytes - _SLACK_BYTES <= mine.memory_bytes
        )


def _in_memory(room: int, gpus: int) -> int:
    return max(ADAPTERS_AT_ONCE, room // max(1, gpus))
