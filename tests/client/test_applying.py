"""`apply` against the real DAGs and ledger, cut off at any moment."""

import uuid
from contextlib import suppress

from hypothesis import given, settings
from hypothesis import strategies as st

from slipway.client import Action
from slipway.client.applying import Applying
from slipway.client.client import Ended
from slipway.client.declared import Entry
from slipway.core.dags import DEPLOY_DAG, ENDPOINT_DAG, SCALE_DAG
from slipway.ledger import reports
from slipway.ledger.applied_queries import applied_by
from slipway.serving.replicas import Replicas
from slipway.settings import Settings
from slipway.submission.model import Submission
from tests.support.ledger import PORTAL
from tests.support.scheduler import SETTINGS, World


class CutOffError(Exception):
    pass


class WorldClient:
    """The client's calls, as runs in a world. The process dies after so many."""

    def __init__(self, world, lives=-1):
        self.world, self.lives, self.tag = world, lives, ""

    def tagging(self, tag):
        self.tag = tag
        return self

    def unfinished_runs(self, _user, tag):
        return [run for run in self.world.running if tag in run.run_id]

    def applied(self):
        return applied_by(self.world.ledger, PORTAL)

    def wait(self, run):
        run.advance(2)
        self._spend()
        self.world.finish()
        return Ended(run.state == "success", reports.run_report(self.world.ledger, run.run_id))

    def submit(self, conf):
        return self._start(self.world.trigger(DEPLOY_DAG, **conf))

    def act(self, name, action):
        if action is Action.TEARDOWN:
            return self._start(self.world.end(name))
        return self.submit(self.world.row(name).content.model_dump(mode="json"))

    def scale(self, name, least, most):
        return self._start(self.world.trigger(SCALE_DAG, submission_id=name, min_replicas=least, max_replicas=most))

    def promote(self, name, endpoint, canary):
        return self._start(self.world.trigger(ENDPOINT_DAG, endpoint=endpoint, submission_id=name))

    def delete_endpoint(self, name):
        return self._start(self.world.trigger(ENDPOINT_DAG, endpoint=name, action="delete"))

    def _start(self, run):
        run.run_id = uuid.uuid4().hex + self.tag
        self._spend()
        return run

    def _spend(self):
        self.lives -= 1
        if self.lives == 0:
            raise CutOffError


def entries(file):
    return [
        Entry.of(
            Submission(
                model_repo=f"acme/{name}",
                model_name=name,
                endpoint=f"to-{name}" if is_promoted else None,
                min_replicas=replicas,
            ),
            {"acme": commit},
            Replicas(min=replicas, max=replicas),
        )
        for name, (commit, replicas, is_promoted) in file.items()
    ]


def apply(world, file, lives=-1):
    applying = Applying(WorldClient(world, lives), entries(file))
    applying.await_earlier()
    changes = applying.carry_out(applying.plan(prune=True))
    assert applying.failures == {}
    return changes


FILES = st.dictionaries(st.sampled_from("ab"), st.tuples(st.sampled_from("123"), st.integers(1, 2), st.booleans()))


def test_after_any_edits_and_cuts_the_fleet_is_as_the_last_file_says(world, monkeypatch):
    monkeypatch.setattr(Settings, "load", lambda: SETTINGS.model_copy(update={"max_gpus": None}))

    @settings(max_examples=8)
    @given(st.lists(st.tuples(FILES, st.integers(1, 9)), min_size=1, max_size=3), FILES)
    def check(earlier, last):
        world = World()
        world.deploy("by-hand", endpoint="by-hand").advance()
        for file, lives in earlier:
            with suppress(CutOffError):
                apply(world, file, lives)
        ids = {each.name: each.submission_id for each in apply(world, last)}
        fleet, wanted = applied_by(world.ledger, PORTAL), {each.name: each for each in entries(last)}
        promoted = {entry.asked.endpoint: ids[name] for name, entry in wanted.items() if entry.asked.endpoint}
        assert {each.name: each.submission_id for each in fleet.endpoints} == promoted | {"by-hand": "by-hand"}
        for_rollbacks = {each.previous for each in fleet.endpoints}
        assert {
            each.submission_id: (each.applied_from, each.replicas, each.is_deployed)
            for each in fleet.versions
            if each.submission_id in ids.values() or each.submission_id not in for_rollbacks
        } == {ids[name]: (entry.digest, entry.replicas, True) for name, entry in wanted.items()}
        runs = len(world.runs)
        assert ({each.action for each in apply(world, last)} <= {"unchanged"}, len(world.runs)) == (True, runs)

    check()


def test_scaling_makes_no_version_and_one_that_fails_leaves_the_old_one_serving(world):
    [made] = apply(world, {"a": ("1", 1, True)})
    [scaled] = apply(world, {"a": ("1", 2, True)})
    assert (made.action, scaled.action, made.submission_id, scaled.submission_id) == (
        "create",
        "update",
        "a_v1",
        "a_v1",
    )
    world.latency_s = 99
    applying = Applying(WorldClient(world), entries({"a": ("2", 1, True)}))
    applying.carry_out(applying.plan(prune=False))
    assert (applying.failures["a"].code, world.status("a_v1")) == ("too_slow", "deployed")
