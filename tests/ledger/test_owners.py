"""Teams, transfers, and the one owner of each name."""

from contextlib import suppress

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test
from sqlalchemy import select, text

from slipway.accounts.keys import KeyRequest
from slipway.arenas.arena import Rules
from slipway.core.dags import ENDPOINT_DAG, SCALE_DAG
from slipway.core.errors import Code, RefusalError, SlipwayError
from slipway.core.ticket import Ticket
from slipway.ledger import reports
from slipway.ledger.accounts import keys, teams, transfers
from slipway.ledger.arenas import arena_queries, arenas
from slipway.ledger.serving import endpoint_queries, services
from slipway.ledger.serving.routing_queries import publish_config, read_table
from slipway.ledger.submissions import submission_queries
from slipway.ledger.tables import Base, StayRow, SubmissionRow, now
from slipway.serving.routing import Grant
from slipway.serving.service import Replicas
from slipway.settings import Settings
from slipway_gateway import auth
from slipway_gateway.addresses import Address
from tests.support.ledger import admit, change_endpoint, claim, clean_up, code_of, deploy, fail, new_run, withdraw
from tests.support.refusals import refused_with

SETTINGS = Settings(admins=["root"], max_gpus_per_developer=3, max_gpus=7, max_live_per_developer=3)


def submit(ledger, user, name, **fields):
    ticket = admit(ledger, SETTINGS, user, submission_id=name, **fields)
    try:
        claim(ledger, ticket)
        services.reserve(ledger, ticket, SETTINGS)
    except SlipwayError:
        clean_up(ledger, fail(ledger, ticket))
        raise
    return deploy(ledger, ticket, SETTINGS)


def change(ledger, user, *what, **more):
    return change_endpoint(ledger, *what, user=user, settings=SETTINGS, **more)


def scale(ledger, user, name, count):
    services.scale(ledger, new_run(ledger, SCALE_DAG, user), name, Replicas(min=count, max=count), SETTINGS)


def make_key(ledger, user, name="app", **fields):
    return keys.create(ledger, user, KeyRequest(name=name, **fields), SETTINGS).key


def reached(table, key, name):
    """Which submissions answer a call with that key."""
    with suppress(RefusalError):
        return set(auth.admit(table, auth.grant_of(table, f"Bearer {key}"), Address("call", None), name).weights)
    return set()


@pytest.fixture
def ledger(ledger):
    publish_config(ledger, SETTINGS)
    return ledger


def test_a_submission_and_an_endpoint_of_different_owners_cannot_share_a_name(ledger):
    submit(ledger, "ada", "support", endpoint="shop")
    submit(ledger, "eve", "hers")
    for user in ("eve", "root"):
        with refused_with(403, match="another owner's submission"):
            change(ledger, user, "promote", "support", "hers", open=True)
    with refused_with(403, match="another owner's submission"):
        submit(ledger, "eve", "other", endpoint="support")
    assert code_of(lambda: submit(ledger, "eve", "shop")) is Code.DUPLICATE_SUBMISSION
    change(ledger, "ada", "promote", "support", "support")


def test_an_endpoint_keeps_its_owner_and_its_keys_whatever_an_admin_promotes_to_it(ledger):
    submit(ledger, "ada", "old", endpoint="chat")
    submit(ledger, "eve", "new")
    hers, others = make_key(ledger, "ada"), make_key(ledger, "eve")
    change(ledger, "root", "promote", "chat", "new")
    assert [reached(read_table(ledger), key, "chat") for key in (hers, others)] == [{"new"}, set()]
    with refused_with(403):
        change(ledger, "eve", "delete", "chat")
    change(ledger, "ada", "rollback", "chat")


def test_opening_an_endpoint_moves_no_traffic_and_ends_no_canary(ledger):
    for name in ("old", "new", "next"):
        submit(ledger, "ada", name)
    change(ledger, "ada", "promote", "chat", "old")
    promoting, closing, opening = (new_run(ledger, ENDPOINT_DAG, "ada") for _ in range(3))
    change(ledger, "ada", "open", "chat", run=opening)
    change(ledger, "ada", "promote", "chat", "new", run=promoting, open=False)
    change(ledger, "ada", "canary", "chat", "next")
    change(ledger, "ada", "close", "chat", run=closing)  # It was asked for before the opening.
    found = endpoint_queries.endpoint_detail(ledger, "chat")
    assert (found.open, found.weights, found.canary.state) == (True, {"new": 90, "next": 10}, "running")


def test_a_team_owns_and_pays_and_whoever_leaves_it_loses_its_models_even_by_a_key_that_names_them(ledger):
    with refused_with(403, match="Only an admin"):
        teams.set_members(ledger, "search", ["ada"], "ada", SETTINGS)
    teams.set_members(ledger, "search", ["ada", "bob"], "root", SETTINGS)
    with refused_with(403, match="not in the team"):
        submit(ledger, "eve", "ours", team="search")
    submit(ledger, "ada", "ours", team="search", endpoint="chat", arena="ring")
    report = reports.submission_report(ledger, "ours")
    assert {report.owner, report.submission.developer_uid, arena_queries.describe(ledger, "ring").owner} == {
        "team:search"
    }
    scale(ledger, "bob", "ours", 2)
    made = (
        make_key(ledger, "ada"),
        make_key(ledger, "ada", "named", models=["chat"]),
        make_key(ledger, "ada", team="search"),
    )
    assert [reached(read_table(ledger), key, "chat") for key in made] == [{"ours"}] * 3
    teams.set_members(ledger, "search", ["bob"], "bob", SETTINGS)
    assert [reached(read_table(ledger), key, "chat") for key in made] == [set(), set(), {"ours"}]
    with refused_with(403, match="belongs to team:search"):
        scale(ledger, "ada", "ours", 1)


def test_a_transfer_moves_everything_and_its_keys_open_nothing_more(ledger):
    submit(ledger, "ada", "hers", endpoint="chat", arena="ring", max_replicas=2)
    submit(ledger, "bob", "his", max_replicas=2)
    key = make_key(ledger, "ada")
    for user in ("ada", "bob"):
        with refused_with(403):
            transfers.transfer(ledger, "ada", "bob", user, SETTINGS)
    assert code_of(lambda: transfers.transfer(ledger, "ada", "bob", "root", SETTINGS)) is Code.QUOTA_EXCEEDED
    scale(ledger, "bob", "his", 1)
    moved = transfers.transfer(ledger, "ada", "bob", "root", SETTINGS)
    assert (moved.submissions, moved.endpoints, moved.arenas, moved.keys) == (("hers",), ("chat",), ("ring",), ("app",))
    assert [reached(read_table(ledger), key, name) for name in ("chat", "his")] == [{"hers"}, set()]
    assert reports.submission_report(ledger, "hers").submission.developer_uid == "bob"
    scale(ledger, "bob", "hers", 1)
    with refused_with(403):
        scale(ledger, "ada", "hers", 2)


USERS = st.sampled_from(["ada", "bob", "eve", "reader"])
NAMES = st.sampled_from(["a", "b", "c", "d"])
"""For submissions, endpoints and arenas alike, so that they collide."""
OWNERS = st.sampled_from(["ada", "bob", "eve", "team"])


class Owners(RuleBasedStateMachine):
    """Three users, a team and a reader ask for anything. The reader's requests reach the ledger only to be refused,
    since Airflow lets it trigger nothing, so here it makes nothing of its own.
    """

    ledger = None

    def __init__(self):
        super().__init__()
        with self.ledger.writing() as db:
            for table in reversed(Base.metadata.sorted_tables):
                if table.name not in ("slipway_secret", "slipway_gateway_config"):
                    db.execute(text(f"DELETE FROM {table.name}"))
        self.team, self.keys = {"ada", "bob"}, {}
        teams.set_members(self.ledger, "team", self.team, "root", SETTINGS)
        submit(self.ledger, "ada", "a", endpoint="b", arena="a", placement="shared")
        submit(self.ledger, "bob", "c", team="team", endpoint="c", placement="shared")
        for user in ("ada", "bob", "eve"):
            self.make_key(user, None, None)

    def holdings(self):
        """By owner: its models, names, traffic, keys and what it is charged for."""
        held, table = {}, read_table(self.ledger)

        def add(owner, *what):
            held.setdefault(owner, set()).add(what)

        with self.ledger.reading() as db:
            for row in db.scalars(select(SubmissionRow)):
                add(row.owner, "model", row.id, row.status, row.closing, row.replicas)
                add(row.developer_uid, "quota", row.id, row.reserved_gpus)
            for stay in db.scalars(
                select(StayRow).filter_by(ended_at=None).join(SubmissionRow).filter_by(attached=True)
            ):
                add(stay.developer_uid, "bill", stay.submission_id, stay.min_replicas, stay.max_replicas)
        for each in endpoint_queries.list_endpoints(self.ledger):
            add(each.owner, "endpoint", each.name, each.open, tuple(each.weights.items()))
        for each in arena_queries.list_arenas(self.ledger):
            add(each.owner, "arena", each.name, each.rules)
        for each in keys.visible_to(self.ledger, "root", SETTINGS):
            add(each.owner, "key", each.name, each.models)
        for name, route in (*table.submissions.items(), *table.endpoints.items()):
            grant = Grant(0, frozenset([route.owner]), None, now(), None, None, None)
            add(
                route.owner,
                "answered by",
                name,
                *sorted(auth.admit(table, grant, Address("call", None), name).weights),
            )
        return held

    def attempt(self, user, action):
        own, before = {user, *["team:team"] * (user in self.team)}, self.holdings()
        with suppress(SlipwayError):
            action()
        after = self.holdings()
        assert {owner for owner in before | after if before.get(owner) != after.get(owner)} <= own

    @rule(
        user=USERS.filter("reader".__ne__),
        name=NAMES,
        team=st.sampled_from([None, "team"]),
        replicas=st.integers(1, 3),
        placement=st.sampled_from(["shared", "dedicated"]),
        endpoint=st.none() | NAMES,
        arena=st.none() | NAMES,
        developer_uid=st.sampled_from([None, None, None, "ada"]),
    )
    def submit(self, user, name, replicas, **fields):
        self.attempt(user, lambda: submit(self.ledger, user, name, max_replicas=replicas, **fields))

    @rule(user=USERS, name=NAMES, keep_builds=st.booleans(), force=st.booleans())
    def end(self, user, name, keep_builds, force):
        ticket = Ticket(run=0, run_id="", submission_id=name)
        if not force or self.fronts_only_its_owners(name):
            self.attempt(
                user, lambda: clean_up(self.ledger, withdraw(self.ledger, ticket, keep_builds, user, SETTINGS, force))
            )

    def fronts_only_its_owners(self, name):
        """Whoever puts another owner's model behind an endpoint has let that owner end it."""
        row = submission_queries.submission_row(self.ledger, name)
        return all(
            each.owner == row.owner for each in endpoint_queries.list_endpoints(self.ledger) if name in each.weights
        )

    @rule(user=USERS, name=NAMES, count=st.integers(1, 4))
    def scale(self, user, name, count):
        self.attempt(user, lambda: scale(self.ledger, user, name, count))

    @rule(
        user=USERS, action=st.sampled_from(["promote", "canary"]), name=NAMES, target_name=NAMES, is_open=st.booleans()
    )
    def promote(self, user, action, name, target_name, is_open):
        self.attempt(user, lambda: change(self.ledger, user, action, name, target_name, open=is_open))

    @rule(user=USERS, name=NAMES, weights=st.dictionaries(NAMES, st.integers(1, 9), min_size=2))
    def split(self, user, name, weights):
        self.attempt(user, lambda: change(self.ledger, user, "split", name, weights=weights))

    @rule(user=USERS, action=st.sampled_from(["rollback", "delete", "open", "close"]), name=NAMES)
    def change_endpoint(self, user, action, name):
        self.attempt(user, lambda: change(self.ledger, user, action, name))

    @rule(user=USERS, name=NAMES, endpoint=st.none() | NAMES, guest=USERS, deletes=st.booleans())
    def change_arena(self, user, name, endpoint, guest, deletes):
        if deletes or user == "reader":
            self.attempt(user, lambda: arenas.delete_arena(self.ledger, name, user, SETTINGS))
        else:
            rules = Rules(endpoint=endpoint, guests=[guest])
            self.attempt(user, lambda: arenas.set_rules(self.ledger, name, rules, user, SETTINGS))

    @rule(
        user=USERS.filter("reader".__ne__),
        models=st.none() | st.lists(NAMES, min_size=1),
        team=st.sampled_from([None, "team"]),
    )
    def make_key(self, user, models, team):
        name = f"key{len(self.keys)}"
        self.attempt(
            user, lambda: self.keys.update({name: make_key(self.ledger, user, name, models=models, team=team)})
        )

    @rule(user=USERS, owner=st.sampled_from(["ada", "bob", "eve", "team:team"]), number=st.integers(0, 4))
    def revoke_key(self, user, owner, number):
        self.attempt(user, lambda: keys.revoke(self.ledger, user, owner, f"key{number}", SETTINGS))

    @rule(user=USERS, members=st.sets(st.sampled_from(["ada", "bob", "eve"]), min_size=1))
    def set_team(self, user, members):
        self.attempt(user, lambda: teams.set_members(self.ledger, "team", members, user, SETTINGS))
        self.team = members if user in self.team else self.team
        assert set(teams.list_teams(self.ledger)[0].members) == self.team

    @rule(user=USERS, giver=OWNERS, receiver=OWNERS)
    def transfer(self, user, giver, receiver):
        self.attempt(user, lambda: transfers.transfer(self.ledger, giver, receiver, user, SETTINGS))

    @invariant()
    def a_key_opens_only_what_is_open_or_its_owners(self):
        table = read_table(self.ledger)
        for key in keys.visible_to(self.ledger, "root", SETTINGS):
            own = {key.owner, *["team:team"] * (key.owner in self.team)}
            opened = auth.callable_routes(table, auth.grant_of(table, f"Bearer {self.keys[key.name]}"))
            assert all(route.is_open or route.owner in own for route in opened)

    @invariant()
    def no_quota_is_passed(self):
        def gpus(rows):
            return sum(
                max(each.replicas.max for each in rows if each.service_name == name)
                for name in {row.service_name for row in rows}
            )

        with self.ledger.reading() as db:
            live = db.scalars(select(SubmissionRow).filter_by(status="deployed")).all()
        assert gpus(live) <= 7
        for developer in {row.developer_uid for row in live}:
            assert max(len(theirs := [row for row in live if row.developer_uid == developer]), gpus(theirs)) <= 3


@pytest.mark.extended
def test_nobody_changes_anothers_traffic_bill_names_or_models_and_no_quota_is_passed(ledger, monkeypatch):
    monkeypatch.setattr(Owners, "ledger", ledger)
    run_state_machine_as_test(Owners, settings=settings(max_examples=12, stateful_step_count=25))
