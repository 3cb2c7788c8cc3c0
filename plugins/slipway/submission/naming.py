"""Submission ids, and the names of their services."""

import hashlib
import re
from collections.abc import Iterator
from itertools import count

from slipway.submission.intake.repo_names import pushed_name

MAX_ID_CHARS = 32


def repo_slug(repo: str) -> str:
    """Pushes of one folder are versions of one model."""
    return re.sub(r"[^a-z0-9]", "-", (pushed_name(repo) or repo).lower())


def submission_id(repo: str, version: int) -> str:
    slug, suffix = repo_slug(repo), f"_v{version}"
    if len(slug + suffix) > MAX_ID_CHARS:
        suffix = f"_{int(_digest(pushed_name(repo) or repo), 16) % 100_000}{suffix}"
    return slug[: MAX_ID_CHARS - len(suffix)] + suffix


def version_of(submission_id: str) -> int:
    found = re.search(r"_v(\d{1,8})$", submission_id)
    return int(found[1]) if found else 0


def series_of(submission_id: str) -> str:
    return re.sub(r"_v\d{1,8}$", "", submission_id)[:52].rstrip("_.-")


def service_names(submission_id: str, namespace: str) -> Iterator[str]:
    """Candidate names for the service, the simplest first. The caller takes the first that is free."""
    # KServe checks no length, but past these KEDA refuses its autoscaler's name, or the host name is too long.
    room = min(44, 52 - len(namespace))
    name = re.sub(r"[^a-z0-9]+", "-", submission_id.lower()).strip("-")
    # KServe appends these words to a name, and later finds its components by them.
    name = name.replace("-predictor", "-pred").replace("-default", "-dflt")
    # Under Knative the name is also that of a Kubernetes Service, which must not be an endpoint's.
    name = name.replace("-endpoint", "-endpt")
    if not name[:1].isalpha():
        name = f"m-{name}".rstrip("-")
    if len(name) <= room:
        yield name
    for attempt in count():
        yield f"{name[: room - 7].rstrip('-')}-{_digest(f'{submission_id}/{attempt}')[:6]}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
