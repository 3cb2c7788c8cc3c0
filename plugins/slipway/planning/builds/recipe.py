"""Everything that decides a build's bytes."""

import hashlib
from typing import Self

from slipway.core.frozen import Frozen
from slipway.planning.plan import BuildPlan
from slipway.storage.formats import BUILD_FORMAT, Manifest
from slipway.submission.model import Profile


class Recipe(Frozen):
    """A build is made once for each recipe. Without calibration, equal recipes give equal tensors on any machine."""

    commit: str
    profile: Profile
    format_version: int = BUILD_FORMAT
    base_commit: str | None = None
    repairs: tuple[str, ...] = ()
    calibration: str | None = None
    """The hash of the calibration text."""
    adapter_format: int = 0
    narrow_group: int | None = None
    """Where a model without experts has smaller groups than it could, so that it can be split among GPUs."""

    def __str__(self) -> str:
        # Ledgers and journals store hashes of this text. A new field must add to it only where that field is set.
        base = f" base={self.base_commit}" if self.base_commit else ""
        repairs = f" repairs={','.join(self.repairs)}" if self.repairs else ""
        calibration = f" calibration={self.calibration}" if self.calibration else ""
        adapter = f" adapter={self.adapter_format}" if self.adapter_format else ""
        group = f" group={self.narrow_group}" if self.narrow_group else ""
        return f"{self.format_version} {self.commit} {self.profile}{base}{repairs}{calibration}{adapter}{group}"

    @property
    def digest(self) -> str:
        """The build's identity."""
        return hashlib.sha256(str(self).encode()).hexdigest()

    @classmethod
    def of(cls, build: BuildPlan | Manifest) -> Self:
        """Of a build that is planned, or of one that is stored."""
        version = build.format_version if isinstance(build, Manifest) else BUILD_FORMAT
        return cls(format_version=version, **build.model_dump(include=set(cls.model_fields) - {"format_version"}))
