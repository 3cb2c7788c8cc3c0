"""A ledger of format 0009, written by the release that had it."""

import json
from datetime import date

import pytest
from pydantic_core import to_jsonable_python

from slipway.accounts.usage import Period
from slipway.ledger import reports
from slipway.ledger.accounts import keys, usage_queries
from slipway.ledger.arenas import arena_queries
from slipway.ledger.database import Ledger
from slipway.ledger.serving import endpoint_queries
from slipway.ledger.serving.routing_queries import publish_config, read_table
from slipway.ledger.tables import now
from slipway_gateway import auth
from slipway_gateway.addresses import Address
from tests.compat.test_stored import as_released, without_clocks
from tests.support.ledger import SETTINGS
from tests.support.release import Release
from tests.support.server_fixtures import new_database

WRITE_LEDGER = """
import json, sys
from datetime import date, timedelta
from pydantic_core import to_json
from sqlalchemy import text
from slipway.accounts.keys import KeyRequest
from slipway.accounts.usage import PodLifetime
from slipway.ledger.accounts import keys, metering, traffic, usage_queries
from slipway.ledger.arenas import arena_queries
from slipway.ledger.database import Ledger
from slipway.ledger.serving import endpoint_queries, thumbs
from slipway.serving.feedback import Origin
from tests.support.arenas import win
from tests.support.ledger import *
(ledger := Ledger(sys.argv[1])).migrate(SETTINGS)
as_root = {"user": "root", "settings": Settings(admins=["root"])}
for name, user, more in [
    ("support", "ada", {"endpoint": "chat", "arena": "ring"}), ("next", "ada", {"arena": "ring"}),
    ("warm", "ada", {"placement": "shared"}), ("cold", "eve", {"placement": "shared"}), ("hers", "eve", {}),
]:
    deploy(ledger, admit(ledger, user=user, submission_id=name, **more))
made = {user: keys.create(ledger, user, KeyRequest(name="app"), SETTINGS).key for user in ("ada", "eve")}
win(ledger, "ring", "support", "next", 3)
canary = change_endpoint(ledger, "canary", "chat", "next", user="ada").run
counts = {"requests": 9, "failed": 1, "empty": 2, "cut_off": 3, "latencies": {20: 5, 30: 3}}
sides = [{"canary": canary, "at": now() - timedelta(seconds=n), "process": "p", "is_candidate": n < 50} | counts
         for n in range(0, 100, 7)]
tokens = {"day": now().date(), "process": "p", "key_id": 1, "model": "chat"}
traffic.record(ledger, [tokens | dict.fromkeys(("requests", "input_tokens", "output_tokens"), 4)], sides)
thumbs.record(ledger, "answer", Origin(0, 2, 0, canary), "chat", is_up=False)
change_endpoint(ledger, "promote", "chat", "hers", **as_root)
change_endpoint(ledger, "promote", "support", "hers", user="eve", open=True)
with ledger.writing() as db:
    db.execute(text("UPDATE slipway_shares SET began_at = began_at - interval '3 days', "
                    "ended_at = ended_at - interval '2 days'"))
    db.execute(text("UPDATE slipway_shares SET began_at = began_at + interval '1 day' WHERE ended_at IS NULL"))
shared, at = reports.submission_report(ledger, "warm").service.name, now()
pods = [PodLifetime(name, name, "predictor", 2, at - timedelta(hours=60), at) for name in (shared, "support")]
metering.record_pods(ledger, [*pods, PodLifetime("q", "hers", "quantizer", 1, at - timedelta(seconds=9), at)], at, None)
print(to_json({
    "keys": made,
    "reports": {name: reports.submission_report(ledger, name) for name in ("support", "next", "warm", "cold", "hers")},
    "usage": usage_queries.usage(ledger, date(2020, 1, 1), at.date(), "day"),
    "endpoint": endpoint_queries.endpoint_detail(ledger, "chat"),
    "arena": arena_queries.describe(ledger, "ring"),
}).decode())
"""


@pytest.fixture(scope="module")
def upgraded(postgres, tmp_path_factory):
    url = new_database(postgres)
    written = json.loads(Release(tmp_path_factory.mktemp("release"), "02600d8").python(WRITE_LEDGER, url))
    (ledger := Ledger(url)).migrate(SETTINGS)
    publish_config(ledger, SETTINGS)
    yield ledger, written
    ledger.engine.dispose()


def test_its_reports_bills_arenas_and_canaries_open_whole(upgraded):
    def as_json(value, written):
        return as_released(to_jsonable_python(value), written)

    ledger, written = upgraded
    for name, report in written["reports"].items():
        assert without_clocks(as_json(reports.submission_report(ledger, name), report)) == without_clocks(report)
    assert (
        as_json(usage_queries.usage(ledger, date(2020, 1, 1), now().date(), Period.DAY), written["usage"])
        == written["usage"]
    )
    assert as_json(arena_queries.describe(ledger, "ring"), written["arena"]) == written["arena"]
    endpoint = as_json(endpoint_queries.endpoint_detail(ledger, "chat"), written["endpoint"])
    endpoint["canary"]["totals"]["at"] = written["endpoint"]["canary"]["totals"]["at"]
    assert endpoint == written["endpoint"]


def test_an_endpoint_goes_to_its_first_owner_and_a_name_that_two_have_answers_each_ones_key(upgraded):
    def reached(user, name):
        grant = auth.grant_of(table, f"Bearer {written['keys'][user]}")
        return list(auth.admit(table, grant, Address("call", None), name).weights)

    (ledger, written), table = upgraded, read_table(upgraded[0])
    assert {each.name: each.owner for each in endpoint_queries.list_endpoints(ledger)} == {
        "chat": "ada",
        "support": "eve",
    }
    assert (reached("ada", "support"), reached("eve", "support")) == (["support"], ["hers"])
    assert [bool(keys.visible_to(ledger, user, SETTINGS)[0].last_used_at) for user in ("ada", "eve")] == [True, False]
