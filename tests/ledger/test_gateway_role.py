"""The gateway's role in Postgres. The gateway's own tests all run under it."""

import uuid

import psycopg
import pytest
from sqlalchemy import text
from sqlalchemy.exc import ProgrammingError

from slipway.core.errors import SlipwayError
from slipway.ledger import gateway_role
from slipway.ledger.database import Ledger
from slipway.ledger.serving.routing_queries import read_table
from tests.support.commands import slipway_json
from tests.support.gateway import as_gateway


def execute(ledger, statement):
    with ledger.engine.begin() as db:
        db.execute(text(statement))


def test_it_cannot_read_what_was_submitted_or_change_who_may_call_what(ledger):
    gateway = as_gateway(ledger)
    for statement in (
        "SELECT * FROM slipway_submissions",
        *(f"SELECT 1 FROM slipway_{table}" for table in ("runs", "suite_replies", "pushes", "webhooks", "charges")),
        "INSERT INTO slipway_keys DEFAULT VALUES",
        "UPDATE slipway_keys SET revoked_at = NULL",
        "UPDATE slipway_endpoints SET is_open = true",
        "UPDATE slipway_targets SET weight = 1",
        "UPDATE slipway_services SET url = ''",
        "UPDATE slipway_submissions SET owner = ''",
        "UPDATE slipway_gateway_config SET id = 2",
        "DELETE FROM slipway_requests",
        "DROP TABLE slipway_tokens",
        "CREATE ROLE another",
    ):
        with pytest.raises(ProgrammingError, match=r"permission denied|must be owner"):
            execute(gateway, statement)
    gateway.engine.dispose()


def test_each_privilege_that_it_lacks_is_named_and_a_migration_restores_exactly_them(ledger):
    gateway, role = as_gateway(ledger), gateway_role.role_name(ledger)
    for each in gateway_role.NEEDED:
        what = f"{each.action} {f'({each.column})' if each.column else ''} ON {each.table}"
        execute(ledger, f"REVOKE {what} FROM {role}")
        assert gateway_role.lacking(ledger) == [each]
        execute(ledger, f"GRANT {what} TO {role}")
    execute(ledger, f"REVOKE ALL ON slipway_keys FROM {role}; GRANT ALL ON slipway_runs TO {role}")
    as_gateway(ledger)
    assert gateway_role.lacking(ledger) == []
    with pytest.raises(ProgrammingError):
        execute(gateway, "SELECT 1 FROM slipway_runs")
    gateway.engine.dispose()


def test_an_ordinary_owner_migrates_and_is_told_if_it_may_not_make_the_role(postgres):
    name, password = f"site-{uuid.uuid4().hex[:8]}", "it's 100% :odd"
    url = postgres.database_url(name).replace(f"slipway:{postgres.secret('postgres')}", f"{name}:own")
    env, ledger = {"SLIPWAY_LEDGER_URL": url, "SLIPWAY_GATEWAY_PASSWORD": password}, Ledger(url)
    with psycopg.connect(postgres.database_url("postgres"), autocommit=True) as server:
        server.execute(f"""CREATE ROLE "{name}" LOGIN PASSWORD 'own'""")
        server.execute(f'CREATE DATABASE "{name}" OWNER "{name}"')
        code, said = slipway_json("migrate", env=env)
        assert (code, "CREATEROLE" in said["failure"]["remedy"], gateway_role.lacking(ledger)) == (3, True, None)
        server.execute(f'ALTER ROLE "{name}" CREATEROLE')
        gateway_role.provide(ledger, "earlier")
        gateway_role.provide(ledger, password)
        server.execute(f'ALTER ROLE "{name}" NOCREATEROLE')
    gateway_role.provide(ledger, password)  # As when an admin has made it.
    gateway, outdated = (
        Ledger(ledger.engine.url.set(username=f"{name}_gateway", password=each)) for each in (password, "earlier")
    )
    assert read_table(gateway).config.namespace == "slipway"
    with pytest.raises(SlipwayError, match="password"):
        read_table(outdated)
