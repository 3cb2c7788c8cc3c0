"""
### Judge the arenas

Rates each arena's members by their votes. It retires one that is shown to be worse than another, or that is behind
at the arena's cap on battles, and deactivates it unless an endpoint points to it. Where an arena names an endpoint,
the last member left goes there as a canary.
"""

from datetime import UTC, datetime, timedelta

from airflow.sdk import DAG

from slipway.core.dags import JUDGE_DAG
from slipway.provider.notifications import OUTCOMES, page_on_call
from slipway.provider.operators.step import StepOperator
from slipway.provider.steps.arenas import judge
from slipway.provider.wiring import URGENT, dag_defaults
from slipway.settings import Settings

settings = Settings.load()

with DAG(
    JUDGE_DAG,
    description="Retire the arenas' losers, and promote their winners",
    doc_md=__doc__,
    schedule=timedelta(seconds=settings.judge_interval_s) or None,
    start_date=datetime(2025, 1, 1, tzinfo=UTC),
    max_active_runs=1,
    **dag_defaults(settings),
) as dag:
    task = StepOperator(
        step=judge, timed=False, recorded=False, outlets=[OUTCOMES], on_failure_callback=page_on_call, **URGENT
    )
    dag.add_result(task.output)
