import json

import pytest
from standardwebhooks import Webhook

from slipway.core.errors import Code
from slipway.ledger.runs import run_queries
from slipway.ledger.submissions import lifecycle
from slipway.provider import notifications
from slipway.settings import Settings
from tests.support.ledger import admit, clean_up, deploy, fail, new_run, withdraw
from tests.support.serving import serving

SECRET = "whsec_c2VjcmV0IG9mIHRoZSB0ZXN0cw=="


def test_every_final_status_is_delivered_once_the_receiver_is_back_although_no_task_sent_it(ledger, monkeypatch):
    monkeypatch.setattr(notifications._post.retry, "sleep", lambda _: None)
    clean_up(ledger, withdraw(ledger, deploy(ledger, admit(ledger))))
    fail(ledger, new_run(ledger), Code.INVALID_SUBMISSION)
    heard, status = [], 503

    def receive(exchange):
        body = Webhook(SECRET).verify(exchange.body, dict(exchange.headers))
        heard.append((exchange.headers["webhook-id"], body["status"], status))
        exchange.reply(status)

    with serving(receive) as url:
        settings = Settings(webhook_url=url, webhook_secret=SECRET)
        notifications.deliver_waiting(ledger, settings)
        status = 200
        for _ in range(2):
            notifications.deliver_waiting(ledger, settings)
    delivered = [(name, said) for name, said, answer in heard if answer == 200]
    assert [said for _, said in delivered] == ["deployed", "torndown", "failed"]
    assert {(name, said) for name, said, _ in heard} == set(delivered)
    assert len(dict(delivered)) == 3


def test_a_status_and_its_webhook_are_stored_together_or_not_at_all(ledger, monkeypatch):
    ticket, publish = admit(ledger), lifecycle.publish

    def die_before_the_commit(db, row):
        publish(db, row)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(lifecycle, "publish", die_before_the_commit) or deploy(ledger, ticket)
    assert run_queries.waiting(ledger) == []
    deploy(ledger, ticket)
    assert [json.loads(each.body)["status"] for each in run_queries.waiting(ledger)] == ["deployed"]
