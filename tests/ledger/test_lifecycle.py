"""The table of transitions, held against what the ledger's writers do."""

import random
from datetime import UTC, datetime, timedelta
from itertools import product

import pytest
from sqlalchemy import event, inspect
from sqlalchemy.orm import Session

from slipway.core.dags import DEPLOY_DAG, JUDGE_DAG, SWEEP_DAG, TEARDOWN_DAG
from slipway.core.errors import Code, SlipwayError
from slipway.ledger import sweep_queries
from slipway.ledger.submissions import admission, builds, cleanup, lifecycle, submission_queries
from slipway.ledger.submissions.transitions import TRANSITIONS, Actor
from slipway.ledger.tables import Closing, RunRow, SubmissionRow
from slipway.provider.sweeper.rules import Inventory, decide
from slipway.settings import Settings
from slipway.submission.status import Action
from slipway.web.api.actions import offered
from tests.support.ledger import MANIFEST, SETTINGS, admit, claim, clean_up, deploy, fail, new_run, withdraw

ACTORS = {
    DEPLOY_DAG: Actor.DEPLOY_RUN,
    TEARDOWN_DAG: Actor.TEARDOWN_RUN,
    SWEEP_DAG: Actor.SWEEPER,
    JUDGE_DAG: Actor.JUDGE,
}
STARTS = (
    "",
    "deploy",
    "deploy teardown",
    "fail finish",
    "be_too_slow finish",
    "deploy deactivate finish",
    "deploy deactivate finish redeploy fail finish",
)
CAUSE = SlipwayError(Code.CANCELLED, "Swept.", "Retry.")


class Life:
    """One submission, and every writer that can touch it. Old tickets stay in play."""

    def __init__(self, ledger, rng):
        self.ledger, self.rng = ledger, rng
        self.tickets = [admit(ledger)]
        self.deploy_ticket, self.id = self.tickets[0], self.tickets[0].submission_id

    @property
    def row(self):
        return submission_queries.submission_row(self.ledger, self.id)

    def any_ticket(self):
        return self.tickets[-1] if self.rng.random() < 0.85 else self.rng.choice(self.tickets)

    def deploy(self):
        deploy(self.ledger, self.deploy_ticket)

    def be_too_slow(self):
        self.fail(Code.TOO_SLOW)

    def fail(self, code=Code.NO_CAPACITY):
        claim(self.ledger, self.deploy_ticket)
        builds.complete_build(self.ledger, self.deploy_ticket, "model", MANIFEST, {})
        fail(self.ledger, self.deploy_ticket, code)

    def fail_late(self):
        fail(self.ledger, self.any_ticket())

    def retry(self):
        self.deploy_ticket = admission.readmit(self.ledger, self.deploy_ticket, SETTINGS)
        self.tickets.append(self.deploy_ticket)

    def redeploy(self):
        self.deploy_ticket = admit(self.ledger, submission_id=self.id)
        self.tickets.append(self.deploy_ticket)

    def deactivate(self):
        self.tickets.append(withdraw(self.ledger, self.tickets[0], keep_builds=True))

    def teardown(self):
        self.tickets.append(withdraw(self.ledger, self.tickets[0]))

    def clean_up(self):
        clean_up(self.ledger, self.any_ticket())

    def finish(self):
        clean_up(self.ledger, self.tickets[-1])

    def sweep(self):
        """A week later, when every grace period and lifetime is over."""
        later = Inventory(datetime.now(UTC) + timedelta(days=7), [], [], set(), [])
        snapshot = sweep_queries.Snapshot([(self.row, None)], [], [])
        for row, closing, _ in decide(later, snapshot, set(), Settings(lifetime_s=1)).to_end:
            run = new_run(self.ledger, SWEEP_DAG)
            self.tickets.append(cleanup.take_over_if_unchanged(self.ledger, run, row, closing, CAUSE))

    def retire(self):
        if (row := self.row).should_serve:
            run = new_run(self.ledger, JUDGE_DAG)
            self.tickets.append(
                cleanup.take_over_if_unchanged(self.ledger, run, row, Closing.DEACTIVATION, CAUSE, Actor.JUDGE)
            )

    def act_at_random(self):
        weights = {"deploy": 4, "fail": 2, "be_too_slow": 1, "fail_late": 1, "retry": 2, "redeploy": 2}
        weights |= {"deactivate": 2, "teardown": 1, "clean_up": 6, "sweep": 2}
        self.act(*self.rng.choices(list(weights), list(weights.values())))

    def act(self, step):
        try:
            getattr(self, step)()
        except SlipwayError as error:
            # A writer may be refused, but never because it tried what the table lacks.
            if error.code not in (Code.CANCELLED, Code.DUPLICATE_SUBMISSION):
                raise


@pytest.fixture
def seen(monkeypatch):
    """The events that are applied, and the changes of status that reach the database by any way."""
    applied, stored, apply = [], [], lifecycle.apply

    def spy(db, row, happened):
        source = row.status
        apply(db, row, happened)
        applied.append((source, happened, row.status, ACTORS[db.get_one(RunRow, row.current_run).dag_id]))

    def before_flush(db, *_):
        for row in (*db.new, *db.dirty):
            if isinstance(row, SubmissionRow) and (change := inspect(row).attrs.status.history).added:
                stored.append((next(iter(change.deleted), None), row.status))

    monkeypatch.setattr(lifecycle, "apply", spy)
    event.listen(Session, "before_flush", before_flush)
    yield applied, stored
    event.remove(Session, "before_flush", before_flush)


@pytest.mark.extended
def test_writers_in_any_order_make_every_transition_of_the_table_and_no_other(ledger, seen):
    applied, stored = seen
    for seed in range(12):
        life = Life(ledger, random.Random(seed))
        for _ in range(20):
            life.act_at_random()
    # Chance alone would miss a rare row, so also try each move from each resting state, with and without a cleanup.
    for start, move in product(STARTS, ("retry", "redeploy", "deactivate", "teardown", "sweep", "retire")):
        life = Life(ledger, random.Random(0))
        for step in (*start.split(), move, "sweep", "finish"):
            life.act(step)
    assert stored == [(source, target) for source, _, target, _ in applied if source is not target]
    assert {each[:3] for each in applied} == {each[:3] for each in TRANSITIONS}
    who_may = {each[:3]: each.actor for each in TRANSITIONS}
    assert [each for each in applied if who_may[each[:3]] not in (each[3], Actor.CURRENT_RUN)] == []


@pytest.mark.parametrize(
    ("steps", "actions"),
    [
        ("", "resubmit teardown"),
        ("deploy", "resubmit deactivate teardown"),
        ("fail", "retry redeploy resubmit teardown"),
        ("deploy deactivate", "redeploy resubmit deactivate teardown"),
        ("deploy deactivate finish", "redeploy resubmit teardown"),
        ("teardown finish", "redeploy resubmit"),
    ],
)
def test_a_page_offers_what_applies_and_the_ledger_accepts_each(ledger, steps, actions):
    for action in actions.split():
        life = Life(ledger, random.Random(0))
        for step in steps.split():
            getattr(life, step)()
        assert offered(life.row) == actions.split()
        if action != Action.RESUBMIT:
            before = life.row.attempt
            getattr(life, action)()
            assert life.row.attempt == before + 1
