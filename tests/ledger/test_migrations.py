import psycopg
import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext

from slipway.chat.formatter import preset
from slipway.core.errors import Code, SlipwayError
from slipway.ledger import reports
from slipway.ledger.database import Ledger
from slipway.ledger.submissions import submission_queries
from slipway.ledger.tables import Base
from slipway.settings import Settings
from tests.support.cases import ROOT
from tests.support.ledger import SETTINGS, admit, new_run


def test_the_migrations_make_the_tables_that_the_code_expects_and_can_be_repeated(ledger):
    ledger.migrate(SETTINGS)
    ledger.check_migrated()
    with ledger.engine.connect() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": "slipway_version"})
        assert compare_metadata(context, Base.metadata) == []


def test_a_ledger_that_is_not_migrated_says_how_to(database_url):
    with pytest.raises(SlipwayError, match="slipway migrate"):
        new_run(Ledger(database_url))


def test_rows_of_the_first_format_open_whole(database_url):
    with psycopg.connect(database_url, autocommit=True) as db:
        db.execute((ROOT / "tests/stored/ledger-0001.sql").read_text())
    (ledger := Ledger(database_url)).migrate(SETTINGS)
    report = reports.submission_report(ledger, "acme-chat_v1")
    assert (report.status, report.builds[0].profile, report.stress.passed) == ("deployed", "w8a16", True)
    assert reports.submission_report(ledger, "acme-chat_v2").failure.code is Code.TOO_SLOW
    # It did not store who submitted it, or what they asked for.
    settings = Settings(admins=["root"])
    again = admit(ledger, settings, "root", submission_id="acme-chat_v2")
    assert submission_queries.submission_row(ledger, again.submission_id).content.formatter == preset("pygmalion")
