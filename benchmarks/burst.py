"""100 doomed submissions at once, against the same burst on a DAG of two empty tasks."""

import json
import shutil
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.measuring import show
from slipway.bundled import DAGS
from tests.support.hub import LocalHub
from tests.support.models import save_model
from tests.support.repos import DOOMED
from tests.support.serving import eventually
from tests.support.stack import SETTINGS, running_stack

COUNT = 100
EMPTY_DAG = "two_empty_tasks"
BUNDLES = [
    {"name": name, "classpath": "airflow.dag_processing.bundles.local.LocalDagBundle", "kwargs": {"path": str(path)}}
    for name, path in (("dags-folder", DAGS), ("empty", Path(__file__).with_name("empty_dag")))
]


def measure(scratch):
    tiny = save_model(scratch / "tiny")
    DOOMED["gguf"][0](gguf := shutil.copytree(tiny, scratch / "gguf"))
    environment = SETTINGS | {"AIRFLOW__DAG_PROCESSOR__DAG_BUNDLE_CONFIG_LIST": json.dumps(BUNDLES)}
    with LocalHub() as hub, running_stack(scratch / "sandbox", environment | {"HF_ENDPOINT": hub.url}) as stack:
        eventually(lambda: stack.sql("SELECT 1 FROM dag WHERE dag_id = %s", [EMPTY_DAG], database="airflow"))
        doomed = partial(send_doomed, stack, hub.publish(gguf))

        def good_run():
            stack.submit(hub.publish(tiny))
            return stack.pods

        amid(stack, doomed, good_run, count=12)  # Starts the executor's workers.
        idle_s = statistics.median(amid(stack, doomed, good_run, count=0)[0] for _ in range(3))
        # Airflow takes tasks of equal priority in no set order, so one try may be lucky.
        rounds = [
            (*amid(stack, doomed, good_run), *amid(stack, lambda _: empty_run(stack), partial(empty_run, stack)))
            for _ in range(3)
        ]
        waits, wholes, empty_waits, empty_wholes = map(sorted, zip(*rounds, strict=True))
        ran = "SELECT count(*) FROM task_instance WHERE try_number > 0 AND run_id ~ '^doomed' GROUP BY run_id"
        tasks = statistics.fmean(count for (count,) in stack.sql(ran, database="airflow"))
    detail = f"{wholes[1]:.0f} against {empty_wholes[1]:.0f} s; {tasks:.1f} tasks a run"
    show(f"{COUNT} doomed submissions, over the empty DAG's time", wholes[1] / empty_wholes[1], detail)
    detail = f"{waits[0]:.0f} to {waits[2]:.0f} s; idle {idle_s:.1f} s; the empty DAG's wait {empty_waits[1]:.1f} s"
    show("a good run in their midst has its pod after, s", waits[1], detail, at_most=1.5 * empty_waits[1] + idle_s)


def send_doomed(stack, repo, number):
    """Every other one is refused at admit, and the rest at preflight."""
    stack.submit(repo, run_id=f"doomed_{number}_{time.time_ns()}", **({"top_k": "many"} if number % 2 else {}))


def empty_run(stack):
    """Its wait is over when its second task has run, as a good run's is when its third has made a pod."""
    run = stack.trigger(EMPTY_DAG)
    done = "SELECT 1 FROM task_instance WHERE run_id = %s AND task_id = 'second' AND state = 'success'"
    return lambda: stack.sql(done, [run.run_id], database="airflow")


def amid(stack, send, send_watched, count=COUNT):
    """The seconds that a run waits which is sent in the middle of a burst, and those until the burst has ended."""
    started = time.perf_counter()
    with ThreadPoolExecutor(4) as callers:
        list(callers.map(send, range(count // 2)))
        sent, has_arrived = time.perf_counter(), send_watched()
        rest = callers.map(send, range(count // 2, count))
        eventually(has_arrived, 600)
        waited = time.perf_counter() - sent
        list(rest)
    await_runs(stack, f"(run_id ~ '^doomed' OR dag_id = '{EMPTY_DAG}')")
    whole = time.perf_counter() - started
    await_runs(stack, "TRUE")
    stack.clear_away(stack.standing())
    return waited, whole


def await_runs(stack, condition):
    unfinished = f"SELECT 1 FROM dag_run WHERE state IN ('queued', 'running') AND {condition} LIMIT 1"
    eventually(lambda: not stack.sql(unfinished, database="airflow"), 900, 0.5)
