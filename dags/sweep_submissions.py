"""
### Sweep up after dead runs

Ends submissions whose run died, releases builds after their grace period, removes orphaned pods, services and
uploads, and deactivates services past their lifetime unless an endpoint points to them. It makes services, their
replicas and endpoints agree with the ledger, and records health and GPU time. It also undoes a canary whose run died,
and delivers the webhooks that runs could not.

It deletes only what carries this installation's label and has a minimum age. If it cannot read the ledger or
Airflow, it deletes nothing. Nor does it if the ledger is older than the cluster, as after restoring a backup: it then
fails, and alerts on-call. With `dry_run` it only says what it would do.
"""

from datetime import UTC, datetime, timedelta

from airflow.sdk import DAG, Param

from slipway.core.dags import SWEEP_DAG
from slipway.provider.notifications import OUTCOMES, page_on_call
from slipway.provider.operators.step import StepOperator
from slipway.provider.sweeper.sweep import sweep
from slipway.provider.wiring import URGENT, dag_defaults
from slipway.settings import Settings

settings = Settings.load()

with DAG(
    SWEEP_DAG,
    description="Remove what dead runs left behind",
    doc_md=__doc__,
    schedule=timedelta(seconds=settings.sweep_interval_s) or None,
    start_date=datetime(2025, 1, 1, tzinfo=UTC),
    params={
        "dry_run": Param(False, type="boolean", title="Dry run", description="Only say what would be done."),
        "trust_ledger": Param(
            False, type="boolean", title="Trust the ledger", description="Delete even services that are newer than it."
        ),
    },
    max_active_runs=1,
    **dag_defaults(settings),
) as dag:
    sweeping = StepOperator(
        step=sweep, timed=False, recorded=False, outlets=[OUTCOMES], on_failure_callback=page_on_call, **URGENT
    )
    dag.add_result(sweeping.output)
