"""What preflight pins for a submission: the builds that it needs, and the sizes of its pods."""

from dataclasses import dataclass
from typing import Self

from slipway.core.frozen import Frozen
from slipway.submission.model import Kind, Profile, Submission

REWARD_BATCH_TOKENS = 16_384
"""The most that a reward model reads at once, unless one text is longer."""
ADAPTERS_AT_ONCE = 4
"""How many different ones vLLM runs in a batch. Each has its place on the GPU."""
ENGINE_SHARE = 0.94
"""How much vLLM may take of the memory that is free on a GPU."""
_CACHE_LINE = "vLLM plans this cache: "


@dataclass(frozen=True)
class Batch:
    """The most that vLLM runs in one step. The defaults are its own for a small GPU."""

    sequences: int = 256
    tokens: int = 2048


SMALL_BATCH, LARGE_BATCH = Batch(), Batch(sequences=1024, tokens=8192)
"""The second is vLLM's own for an H100."""


class CacheNeed(Frozen):
    """What the key-value cache takes of each GPU, when the model is split among `gpus`."""

    gpus: int
    first_bytes: dict[int, int]
    """For one sequence that fills the window, by the tokens in a step. vLLM does not start with less."""
    further_bytes: int
    """For each further such sequence."""
    block_bytes: int

    def as_log_line(self) -> str:
        return _CACHE_LINE + self.model_dump_json()

    @classmethod
    def all_in(cls, log: str) -> tuple[Self, ...]:
        """Of the inspector's log."""
        lines = (line for line in log.split("\n") if line.startswith(_CACHE_LINE))
        return tuple(cls.model_validate_json(line.removeprefix(_CACHE_LINE)) for line in lines)


@dataclass(frozen=True)
class Size:
    """What a pod gets."""

    gpus: int
    memory_bytes: int
    scratch_bytes: int
    running_s: int
    """The deadline, from the container's start. It is never pinned, so that on-call can allow a retry more time."""
    cpus: float = 1
    batch: Batch | None = None
    """Only a service has one."""


class CalibrationSuite(Frozen):
    """The version of a suite whose conversations a build is calibrated on."""

    owner: str
    digest: str
    uri: str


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
    cache_needs: tuple[CacheNeed, ...] = ()
    """What vLLM said at `inspect`. For these numbers of GPUs, it replaces the estimate from the five fields above."""
    max_parallel: int = 1
    """The largest power of two that the model's heads and groups can be split by."""
    quantizer_size: Size | None = None
    base_repo: str | None = None
    """Where `repo` is an adapter."""
    base_commit: str | None = None
    repairs: tuple[str, ...] = ()
    calibration: str | None = None
    calibration_suite: CalibrationSuite | None = None
    narrow_group: int | None = None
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
    skips_towers: bool = True
    """A plan that was pinned without this field merges nothing into a tower, and renames nothing in it."""
    image_bytes: int = 0
    """What the largest image takes of a GPU on its way through the tower. 0 if the service takes none."""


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
    def takes_images(self) -> bool:
        return any(build.image_bytes for build in self.builds)

    @property
    def has_adapter(self) -> bool:
        return any(build.kind == "adapter" for build in self.builds)

    def build(self, kind: Kind) -> BuildPlan:
        return next(build for build in self.builds if build.kind == kind)
