import json

import pytest

from slipway.client import Action, Client, SlipwayError, session
from tests.support.serving import serving


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(session, "_WAITS_S", (0, 0))


def test_an_answer_that_is_lost_does_not_submit_twice():
    runs = {}

    def airflow(exchange):
        if exchange.command == "GET":
            return exchange.reply(200, runs[exchange.path.rpartition("/")[2]])
        body = json.loads(exchange.body)
        if body["dag_run_id"] in runs:
            return exchange.reply(409, {"detail": "exists"})
        runs[body["dag_run_id"]] = body | {"triggering_user_name": "portal"}
        return exchange.hang_up()

    with serving(airflow) as url, Client(url, token="t") as client:
        assert [client.submit({"model_repo": "a/b"}).run_id] == list(runs)


def test_an_action_is_repeated_under_one_key():
    keys = []

    def plugin(exchange):
        keys.append(exchange.headers["Idempotency-Key"])
        exchange.reply(*((202, {"dag_id": "d", "run_id": "r"}) if len(keys) == 2 else (502, "")))

    with serving(plugin) as url, Client(url, token="t") as client:
        client.act("s", Action.RESUBMIT)
    assert keys == [keys[0]] * 2


def test_a_credential_never_leaves_the_client():
    requests = []
    with serving(requests.append) as url, Client(url, token="t") as client, pytest.raises(SlipwayError, match="Revoke"):
        client.submit({"model_repo": "a/b", "hf_token": "hunter2"})
    assert requests == []


def test_an_airflow_without_the_plugin_is_explained():
    def home_page(exchange):
        exchange.begin(200, 0, {"Content-Type": "text/html"})

    with serving(home_page) as url, Client(url, token="t") as client, pytest.raises(SlipwayError, match="plugin"):
        client.report("s")
