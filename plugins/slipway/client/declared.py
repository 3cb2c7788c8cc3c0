"""A fleet as files declare it, and the next step towards it for each of its models. It does no I/O."""

import hashlib
import json
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Literal, NamedTuple, Self

from slipway.core.findings import Finding
from slipway.core.frozen import Frozen
from slipway.reports.applied import Applied, Version
from slipway.serving.replicas import Replicas
from slipway.submission.model import Submission
from slipway.submission.naming import series_of

_NOT_A_NEW_VERSION = {"endpoint", "rollout", "min_replicas", "max_replicas", "series", "applied_from"}


class Entry(NamedTuple):
    name: str
    asked: Submission
    digest: str
    """Of all that makes a version, its repos' commits included."""
    replicas: Replicas

    @classmethod
    def of(cls, asked: Submission, commits: dict[str, str], replicas: Replicas) -> Self:
        # Without defaults, so that a field which Slipway gains does not change it.
        content = asked.model_dump(
            mode="json", exclude=_NOT_A_NEW_VERSION | {"generation_params"}, exclude_defaults=True
        )
        identity = json.dumps([content, asked.generation_params.given, commits], sort_keys=True)
        return cls(str(asked.model_name), asked, hashlib.sha256(identity.encode()).hexdigest(), replicas)

    @property
    def conf(self) -> dict[str, Any]:
        """Its promotion is a step of its own."""
        series = self.asked.series or series_of(re.sub(r"[^A-Za-z0-9_.-]+", "-", self.name).strip("_.-") or "model")
        own = {"series": series, "applied_from": self.digest}
        return self.asked.model_dump(mode="json", exclude={"endpoint", "rollout"}) | own


class Step(NamedTuple):
    name: str
    verb: Literal["submit", "redeploy", "scale", "promote", "tear down", "delete the endpoint"]
    target: str
    """A submission's id, an endpoint's name, or for `submit` the entry's name."""


class Change(Frozen):
    name: str
    action: Literal["create", "update", "unchanged", "remove"]
    submission_id: str | None


def conflicts(submissions: Sequence[Submission]) -> Iterator[tuple[int, Finding]]:
    """What keeps sound submissions from being a fleet, by their places."""
    for place, each in enumerate(submissions):
        earlier = submissions[:place]
        if not each.model_name:
            yield place, Finding.invalid("model_name", "Each model in a fleet is known by this. Give it.")
        elif each.model_name in (other.model_name for other in earlier):
            yield place, Finding.invalid("model_name", "Another model has this name too. Give each its own.")
        if each.endpoint and each.endpoint in (other.endpoint for other in earlier):
            yield place, Finding.invalid("endpoint", "Another model has this endpoint too. Keep one.")
        if each.submission_id:
            yield place, Finding.invalid("submission_id", "Each version is given an id. Remove this, or give series.")


def current(entry: Entry, fleet: Applied) -> Version | None:
    same = [each for each in fleet.versions if (each.name, each.applied_from) == (entry.name, entry.digest)]
    return max(
        (each for each in same if each.is_deployed or each.is_inactive), key=lambda each: each.is_deployed, default=None
    )


def next_steps(entries: Sequence[Entry], fleet: Applied, to_prune: Collection[str]) -> list[Step]:
    """They can run side by side. Nothing is ended before its successor has taken over."""
    steps = [step for entry in entries for step in _steps_of(entry, fleet)]
    kept = {entry.asked.endpoint for entry in entries}
    pruned = {each.submission_id for each in fleet.versions if each.name in to_prune}
    steps += [
        Step(name, "delete the endpoint", name) for name in fleet.own_endpoints if name in to_prune and name not in kept
    ]
    return steps + [
        Step(each.name, "tear down", each.submission_id)
        for each in fleet.versions
        if each.submission_id in pruned - _serving(fleet) and each.name not in {entry.name for entry in entries}
    ]


def plan(entries: Sequence[Entry], fleet: Applied, *, prune: bool) -> list[Change]:
    """With `prune` it also removes models and endpoints that `apply` made, and that no entry names any more."""
    changes = []
    for entry in entries:
        version, is_new = current(entry, fleet), entry.name not in {each.name for each in fleet.versions}
        action = "create" if is_new else "update" if _steps_of(entry, fleet) else "unchanged"
        changes.append(Change(name=entry.name, action=action, submission_id=version.submission_id if version else None))
    names, endpoints = {entry.name for entry in entries}, {entry.asked.endpoint for entry in entries}
    gone: dict[str, str | None] = {name: None for name in fleet.own_endpoints if name not in endpoints}
    gone |= {each.name: each.submission_id for each in fleet.versions if each.name not in names}
    return changes + [Change(name=name, action="remove", submission_id=last) for name, last in gone.items() if prune]


def _steps_of(entry: Entry, fleet: Applied) -> list[Step]:
    name, endpoint = entry.name, next((each for each in fleet.endpoints if each.name == entry.asked.endpoint), None)
    if not (version := current(entry, fleet)):
        return [Step(name, "submit", name)]
    if not version.is_deployed:
        return [Step(name, "redeploy", version.submission_id)]
    if version.replicas != entry.replicas:
        return [Step(name, "scale", version.submission_id)]
    if entry.asked.endpoint and not (endpoint and list(endpoint.weights) == [version.submission_id]):
        return [Step(name, "promote", version.submission_id)]
    needed = {version.submission_id, endpoint and endpoint.previous, *_serving(fleet)}
    replaced = (each.submission_id for each in fleet.versions if each.name == name)
    return [Step(name, "tear down", each) for each in replaced if each not in needed]


def _serving(fleet: Applied) -> set[str]:
    return {name for endpoint in fleet.endpoints for name in endpoint.weights}
