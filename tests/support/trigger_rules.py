"""Asks Airflow's own scheduling code what a run of one of the real DAGs does next."""

import uuid
from datetime import UTC, datetime
from functools import cache
from typing import NamedTuple

from airflow.dag_processing.dagbag import DagBag, sync_bag_to_db
from airflow.models import import_all_models
from airflow.models.base import Base
from airflow.models.dagbundle import DagBundleModel
from airflow.models.serialized_dag import SerializedDagModel
from airflow.models.taskmap import TaskMap
from airflow.utils.session import create_session
from airflow.utils.state import DagRunState
from airflow.utils.types import DagRunTriggeredByType, DagRunType

from slipway.bundled import DAGS


class Decision(NamedTuple):
    states: dict
    """With the tasks that Airflow has skipped, or failed for their upstream."""
    ready: list
    run_state: str


@cache
def dags():
    """Also stores them in this process's own SQLite database."""
    from airflow.models.tasklog import LogTemplate

    bag = DagBag(DAGS)
    assert bag.import_errors == {}
    import_all_models()
    with create_session() as db:
        Base.metadata.create_all(db.get_bind())
        db.add_all([DagBundleModel(name="dags"), LogTemplate(filename="log", elasticsearch_id="log")])
        db.flush()
        sync_bag_to_db(bag, "dags", None, session=db)
    return bag.dags


@cache
def decide(dag_id, states, lengths):
    """Both are sets of pairs, by task. `lengths` are of the lists that tasks have returned: 0, or 1 for any more."""
    states, tasks = dict(states), dags()[dag_id].task_dict
    with create_session() as db:
        run = SerializedDagModel.get(dag_id, session=db).dag.create_dagrun(
            run_id=uuid.uuid4().hex,
            run_after=datetime.now(UTC),
            run_type=DagRunType.MANUAL,
            triggered_by=DagRunTriggeredByType.TEST,
            state=DagRunState.RUNNING,
            session=db,
        )
        db.add_all(TaskMap(dag_id, task, run.run_id, -1, length, None) for task, length in lengths)
        for ti in run.get_task_instances(session=db):
            ti.state = states.get(ti.task_id)
            if tasks[ti.task_id].is_mapped and ti.state in ("success", "failed", "deferred"):
                ti.map_index = 0
        while True:
            db.flush()
            ready, _ = run.update_state(session=db, execute_callbacks=False)
            after = {ti.task_id: str(ti.state) for ti in run.get_task_instances(session=db) if ti.state}
            if after == states:
                return Decision(after, sorted(ti.task_id for ti in ready), str(run.state))
            states = after
