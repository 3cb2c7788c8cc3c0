"""The sweeper, after the ledger has been put back to an earlier state."""

from contextlib import contextmanager

import pytest
from sqlalchemy import text

from slipway.cluster.api import Resource
from slipway.ledger.tables import Base
from slipway.provider import notifications
from slipway.provider.operators.step import StepOperator
from slipway.provider.run import TaskFailedError
from slipway.provider.sweeper.sweep import sweep


@contextmanager
def restored_afterwards(ledger):
    names = [table.name for table in Base.metadata.sorted_tables]
    with ledger.writing() as db:
        for name in names:
            db.execute(text(f"CREATE TABLE backup_{name} AS TABLE {name}"))
    yield
    with ledger.writing() as db:
        db.execute(text(f"TRUNCATE {', '.join(names)}"))
        for name in names:
            db.execute(text(f"INSERT INTO {name} TABLE backup_{name}"))


def services(world):
    return set(world.cluster.objects[Resource.INFERENCE_SERVICE])


@pytest.mark.parametrize("newer", ["submitted", "shared", "redeployed", "finished"])
def test_a_sweep_alerts_and_deletes_nothing_until_it_is_told_to_trust_the_ledger(world, monkeypatch, newer):
    world.deploy("old").advance()
    world.deploy("redeployed").advance()
    world.end("redeployed", keep_builds=True).advance()
    (under_way := world.deploy("finished")).advance(2 * (newer == "finished"))
    with restored_afterwards(world.ledger):
        (
            under_way
            if newer == "finished"
            else world.deploy(newer, placement="shared" if newer == "shared" else "dedicated")
        ).advance()
    before, objects, pages = services(world), set(world.objects), []
    assert len(before) == 2

    (run := world.sweep()).clear()
    with pytest.raises(TaskFailedError, match="restored from a backup") as raised:
        StepOperator(step=sweep, timed=False, recorded=False).execute(run._context(StepOperator(step=sweep)))
    monkeypatch.setattr(notifications, "alert", lambda _, said: pages.append(said))
    notifications.page_on_call({"exception": raised.value})
    assert (services(world), world.objects, len(pages)) == (before, objects, 1)

    world.sweep(trust_ledger=True)
    assert (services(world), world.sweep().state) == ({"old"}, "success")
