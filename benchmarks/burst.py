"""100 doomed submissions at once, against the first release."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.measuring import show
from tests.support.hub import LocalHub
from tests.support.models import save_model
from tests.support.release import Release
from tests.support.repos import DOOMED
from tests.support.serving import eventually
from tests.support.stack import SETTINGS, Stack, running_stack

COUNT = 100
FIRST_RELEASE = "6f054bb"


def measure(scratch):
    tiny = save_model(scratch / "tiny")
    DOOMED["gguf"][0](gguf := shutil.copytree(tiny, scratch / "gguf"))
    with LocalHub() as hub:
        doomed, environment = hub.publish(gguf), SETTINGS | {"HF_ENDPOINT": hub.url}
        released_s = on_the_release(scratch, environment, doomed)
        with running_stack(scratch / "sandbox", environment) as stack:
            seconds, tasks = burst(stack, doomed)
            detail = f"{seconds:.0f} against {released_s:.0f} s; {tasks} tasks"
            show(
                f"{COUNT} doomed submissions, over the first release's time", seconds / released_s, detail, at_most=0.5
            )
            # Airflow takes tasks of equal priority in no set order, so one try may be lucky.
            least, median, most = sorted(good_run_amid(stack, doomed, hub.publish(tiny)) for _ in range(3))
            show("a good run in their midst has its pod after, s", median, f"{least:.0f} to {most:.0f} s", at_most=20)


def on_the_release(scratch, environment, doomed):
    release, stack = Release(scratch / "release", FIRST_RELEASE), Stack(scratch / "released-sandbox", environment)
    command = "from slipway.cli.main import main; main()"
    env = environment | {"SLIPWAY_HOME": str(stack.home.path)}
    release.python("import compileall; compileall.compile_dir('.', quiet=1)")
    try:
        release.python(command, "up", env=env)
        stack.connect()
        return burst(stack, doomed)[0]
    finally:
        release.python(command, "down", env=env)


def send(stack, doomed, count):
    """Every other one is refused at admit, and the rest at preflight."""
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(lambda n: stack.submit(doomed, **({"top_k": "many"} if n % 2 else {})), range(count)))


def await_all(stack):
    unfinished = "SELECT 1 FROM dag_run WHERE state IN ('queued', 'running') LIMIT 1"
    eventually(lambda: not stack.sql(unfinished, database="airflow"), 900, 0.5)


def burst(stack, doomed):
    send(stack, doomed, 12)  # Starts the executor's workers.
    await_all(stack)
    started = time.perf_counter()
    runs = send(stack, doomed, COUNT)
    await_all(stack)
    seconds = time.perf_counter() - started
    assert {stack.client.run_report(run.run_id).failure.owner for run in runs} == {"submitter"}
    ran = "SELECT count(*) FROM task_instance WHERE try_number > 0 AND run_id = ANY(%s)"
    return seconds, stack.sql(ran, [[run.run_id for run in runs]], database="airflow")[0][0]


def good_run_amid(stack, doomed, good):
    send(stack, doomed, COUNT // 2)
    started = time.perf_counter()
    stack.submit(good)
    with ThreadPoolExecutor() as pool:
        pool.submit(send, stack, doomed, COUNT // 2)
        eventually(stack.pods, 600)
        seconds = time.perf_counter() - started
    await_all(stack)
    stack.clear_away(stack.standing())
    return seconds
