"""What a report says of a finished build's size and accuracy."""

from collections.abc import Iterable
from typing import Any

from slipway.core.findings import Finding
from slipway.reports.report import Build
from slipway.storage.formats import Manifest
from slipway.submission.model import Profile

HIGH_KL = 0.1


def build_figures(manifest: Manifest) -> dict[str, Any]:
    """Fields of `Build`."""
    return {
        "source_bytes": manifest.source_bytes,
        "stored_bytes": manifest.stored_bytes,
        "calibrated": bool(manifest.calibration),
        "kl": manifest.measurements.kl if manifest.measurements else None,
    }


def accuracy_warnings(builds: Iterable[Build]) -> tuple[Finding, ...]:
    return tuple(_high_kl(build) for build in builds if (build.kl or 0) > HIGH_KL)


def _high_kl(build: Build) -> Finding:
    could_calibrate = build.profile is Profile.W4A16 and not build.calibrated
    message = (
        f"As {build.profile}, {build.repo} is far from its original: the KL divergence is {build.kl:.2f} nats a token, "
        f"and over {HIGH_KL:g} counts as high. Choose a finer profile{', or set calibrate' if could_calibrate else ''}."
    )
    return Finding(code="high_kl", field="profile", message=message)
