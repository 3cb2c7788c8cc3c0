"""What preflight pins for a submission: the builds that it needs, and the sizes of its pods."""

from dataclasses import dataclass

from slipway.core.frozen import Frozen
from slipway.submission.model import Kind, Profile, Submission

REWARD_BATCH_TOKENS = 16_384
"""The most that a reward model reads at once, unless one text is longer."""
ADAPTERS_AT_ONCE = 4
"""How many different ones vLLM runs in a batch. Each has its place on the GPU."""
ENGINE_SHARE = 0.94
"""How much vLLM may take of the memory that is free on a GPU."""


@dataclass(frozen=True)
class Size:
    """What a pod gets."""

    gpus: int
    memory_bytes: int
    scratch_bytes: int
    running_s: int
    """The deadline, from the container's start. It is never pinned, so that on-call can allow a retry more time."""
    cpus: float = 1


class BuildPlan(Frozen):
    kind: Kind
    repo: str
    commit: str
    profile: Profile
    source_bytes: int
    stored_bytes: int
    parameters: int
    gpu_bytes: int
    """The weights once served, where floats have 16 bits."""
    scratch_bytes: int = 0
    """What cannot be streamed: the largest pickled file, and what an adapter needs whole."""
    cache_bytes_per_token: int = 0
    """Of the layers that attend to everything."""
    sliding_cache_bytes_per_token: int = 0
    """Of the layers that keep only the last `sliding_window` tokens."""
    sliding_window: int = 0
    state_bytes: int = 0
    """What recurrent layers keep for each candidate, whatever its length."""
    cache_parallel: int | None = None
    """Among how many GPUs the cache can be split, if that is known."""
    max_parallel: int = 1
    """The largest power of two that the model's heads and groups can be split by."""
    quantizer_size: Size | None = None
    base_repo: str | None = None
    """Where `repo` is an adapter."""
    base_commit: str | None = None
    repairs: tuple[str, ...] = ()
    calibration: str | None = None
    measured: bool = False
    """If it is, the quantizer runs the model, and needs the three sizes below."""
    disk_bytes: int = 0
    host_bytes: int = 0
    device_bytes: int = 0
    adapter_format: int = 0
    """Not 0 for an adapter that is stored by itself."""
    adapter_rank: int = 0
    """Of a shared service's model: the highest that it takes, and the size of such an adapter."""
    adapter_bytes: int = 0


class Plan(Frozen):
    submission: Submission
    """As it is served: the input limit may be lower than was asked for."""
    builds: tuple[BuildPlan, ...]
    service_size: Size | None = None
    """Without one, it is sized by the settings of the day."""
    restricted_repos: tuple[str, ...] = ()
    """Those that were read with the submitter's own rights."""

    @property
    def commits(self) -> dict[str, str]:
        bases = {each.base_repo: each.base_commit for each in self.builds if each.base_repo and each.base_commit}
        return bases | {each.repo: each.commit for each in self.builds}

    @property
    def has_adapter(self) -> bool:
        return any(build.kind == "adapter" for build in self.builds)

    def build(self, kind: Kind) -> BuildPlan:
        return next(build for build in self.builds if build.kind == kind)
