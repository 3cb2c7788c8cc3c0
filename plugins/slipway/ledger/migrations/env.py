"""Run by `Ledger.migrate`, inside its transaction."""

from alembic import context

# A version table of its own, since the ledger may share Airflow's database.
context.configure(connection=context.config.attributes["connection"], version_table="slipway_version")
context.run_migrations()
