"""A fleet as files declare it, and the next step towards it for each of its models. It does no I/O."""

import hashlib
import json
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Literal, NamedTuple, Self

from slipway.accounts.rights import team_owner
from slipway.core.errors import Failure
from slipway.core.findings import Finding
from slipway.core.frozen import Frozen
from slipway.reports.applied import Applied, Hold, HoldCause, Scope, Version
from slipway.serving.service import Replicas
from slipway.submission.model import Submission
from slipway.submission.naming import series_of

_NOT_A_NEW_VERSION = {"endpoint", "rollout", "min_replicas", "max_replicas", "series", "applied_from", "labels"}


class Entry(NamedTuple):
    name: str
    asked: Submission
    digest: str
    """Of all that makes a version, its repos' commits included."""
    replicas: Replicas
    commits: dict[str, str]
    refusal: Failure | None = None
    """Why its user may not have the endpoint, arena, team or developer that it names."""

    @classmethod
    def of(cls, asked: Submission, commits: dict[str, str], replicas: Replicas) -> Self:
        content = _content(asked)
        identity = json.dumps([content, asked.generation_params.given, commits], sort_keys=True)
        return cls(str(asked.model_name), asked, hashlib.sha256(identity.encode()).hexdigest(), replicas, commits)

    @property
    def conf(self) -> dict[str, Any]:
        """Its promotion is a step of its own."""
        series = self.asked.series or series_of(re.sub(r"[^A-Za-z0-9_.-]+", "-", self.name).strip("_.-") or "model")
        own = {"series": series, "applied_from": self.digest}
        return self.asked.as_conf("endpoint", "rollout") | own


class ApplyStep(NamedTuple):
    name: str
    verb: Literal["submit", "redeploy", "scale", "promote", "tear down", "delete the endpoint"]
    target: str
    """A submission's id, an endpoint's name, or for `submit` the entry's name."""


class Change(Frozen):
    name: str
    action: Literal["create", "update", "unchanged", "remove", "held", "failed"]
    submission_id: str | None
    changed: tuple[str, ...] = ()
    """The fields in which its entry differs from what is deployed. `commit` is that of a repo's branch."""
    failure: Failure | None = None
    held_by: HoldCause | None = None

    def failed(self, failure: Failure) -> Self:
        return self.model_copy(update={"action": "failed", "failure": failure})


def _content(asked: Submission) -> dict[str, Any]:
    """Without defaults, so that a field which Slipway gains makes no new version."""
    return asked.model_dump(mode="json", exclude=_NOT_A_NEW_VERSION | {"generation_params"}, exclude_defaults=True)


def scope_of(entries: Sequence[Entry], user: str, *, prune: bool) -> Scope:
    owners = {team_owner(each.asked.team) if each.asked.team else user for each in entries} or {user}
    names = {name for each in entries for name in (each.name, each.asked.endpoint) if name}
    return Scope(owners=tuple(sorted(owners)), names=tuple(sorted(names)), prunes=prune)


def within(scope: Scope, fleet: Applied, *, force: bool) -> Applied:
    """Files that name no team leave the teams' models alone, and the other way round. `force` lifts every hold."""
    theirs = {each.name for each in fleet.endpoints if each.owner in scope.owners}
    versions = tuple(each for each in fleet.versions if each.owner in scope.owners)
    own_endpoints = tuple(name for name in fleet.own_endpoints if name in theirs)
    return fleet.model_copy(
        update={"versions": versions, "own_endpoints": own_endpoints} | ({"holds": ()} if force else {})
    )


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


def next_steps(entries: Sequence[Entry], fleet: Applied) -> list[ApplyStep]:
    """They can run side by side. Nothing is ended before its successor has taken over."""
    return [step for entry in entries for step in _steps_of(entry, fleet)]


def pruning_steps(entries: Sequence[Entry], fleet: Applied, to_prune: Collection[str]) -> list[ApplyStep]:
    kept = {entry.asked.endpoint for entry in entries}
    pruned = {each.submission_id for each in fleet.versions if each.name in to_prune}
    steps = [
        ApplyStep(name, "delete the endpoint", name)
        for name in fleet.own_endpoints
        if name in to_prune and name not in kept
    ]
    return steps + [
        ApplyStep(each.name, "tear down", each.submission_id)
        for each in fleet.versions
        if each.submission_id in pruned - _serving(fleet) and each.name not in {entry.name for entry in entries}
    ]


def plan(entries: Sequence[Entry], fleet: Applied, *, prune: bool) -> list[Change]:
    """With `prune` it also removes models and endpoints that `apply` made, and that no entry names any more."""
    changes = [_change_of(entry, fleet) for entry in entries]
    names, endpoints = {entry.name for entry in entries}, {entry.asked.endpoint for entry in entries}
    gone: dict[str, str | None] = {name: None for name in fleet.own_endpoints if name not in endpoints}
    gone |= {each.name: each.submission_id for each in fleet.versions if each.name not in names}
    return changes + [Change(name=name, action="remove", submission_id=last) for name, last in gone.items() if prune]


def _change_of(entry: Entry, fleet: Applied) -> Change:
    version, earlier = current(entry, fleet), [each for each in fleet.versions if each.name == entry.name]
    compared = version or max(reversed(earlier), key=lambda each: each.is_deployed, default=None)
    change = Change(
        name=entry.name,
        action="create" if not earlier else "update" if _steps_of(entry, fleet) else "unchanged",
        submission_id=version.submission_id if version else None,
        changed=tuple(_differences(entry, compared, fleet)) if compared else (),
    )
    if entry.refusal:
        return change.failed(entry.refusal)
    hold = _hold_on(entry, fleet)
    return change.model_copy(update={"action": "held", "held_by": hold.cause}) if hold else change


def _differences(entry: Entry, version: Version, fleet: Applied) -> Iterator[str]:
    wanted, present = (_content(each) | each.generation_params.given for each in (entry.asked, version.asked))
    if version.applied_from != entry.digest:
        yield from sorted(name for name in wanted | present if wanted.get(name) != present.get(name))
        if any(version.commits.get(repo, commit) != commit for repo, commit in entry.commits.items()):
            yield "commit"
    for bound in ("min", "max"):
        if version.replicas and getattr(version.replicas, bound) != getattr(entry.replicas, bound):
            yield f"{bound}_replicas"
    if entry.asked.endpoint and _targets(entry, fleet) != [version.submission_id]:
        yield "endpoint"


def _targets(entry: Entry, fleet: Applied) -> list[str]:
    return next((list(each.weights) for each in fleet.endpoints if each.name == entry.asked.endpoint), [])


def _hold_on(entry: Entry, fleet: Applied) -> Hold | None:
    """It holds the entry's content, so tearing that version down does not lift it."""
    if (version := current(entry, fleet)) and _targets(entry, fleet) == [version.submission_id]:
        return None
    its_own = (
        each for each in fleet.holds if (each.endpoint, each.applied_from) == (entry.asked.endpoint, entry.digest)
    )
    hold = next(its_own, None)
    return None if hold and hold.cause == "failed canary" and entry.asked.rollout != "canary" else hold


def _steps_of(entry: Entry, fleet: Applied) -> list[ApplyStep]:
    name, endpoint = entry.name, next((each for each in fleet.endpoints if each.name == entry.asked.endpoint), None)
    if _hold_on(entry, fleet):
        return []
    if not (version := current(entry, fleet)):
        return [ApplyStep(name, "submit", name)]
    if not version.is_deployed:
        return [ApplyStep(name, "redeploy", version.submission_id)]
    if version.replicas != entry.replicas:
        return [ApplyStep(name, "scale", version.submission_id)]
    if entry.asked.endpoint and _targets(entry, fleet) != [version.submission_id]:
        return [ApplyStep(name, "promote", version.submission_id)]
    needed = {version.submission_id, endpoint and endpoint.previous, *_serving(fleet)}
    replaced = (each.submission_id for each in fleet.versions if each.name == name)
    return [ApplyStep(name, "tear down", each) for each in replaced if each not in needed]


def _serving(fleet: Applied) -> set[str]:
    return {name for endpoint in fleet.endpoints for name in endpoint.weights}
