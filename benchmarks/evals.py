"""How often the rule for suites is wrong, and what running a suite costs over sending its requests."""

import asyncio
import json
import multiprocessing
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import httpx
from aiohttp import web

from benchmarks.measuring import medians, show, timed, whole_process
from slipway.evaluation.suites.reader import read_suite
from slipway.ledger.database import Ledger
from slipway.ledger.evals.evaluations import EvalJob
from slipway.ledger.evals.suites import latest
from slipway.ledger.runs.tickets import find
from slipway.provider import evals
from slipway.provider.hooks import PlatformHook
from slipway.storage.store import FolderStore
from slipway.submission.model import Policy
from slipway.submission.status import Status
from slipway_sandbox import servers
from slipway_sandbox.home import free_port, is_free
from slipway_sandbox.installer import install_servers
from tests.support.evals import RULE, simulate
from tests.support.ledger import PORTAL, admit, deploy
from tests.support.server_fixtures import new_database, running_alone
from tests.support.serving import eventually

SIMULATIONS = 2000
AT_ONCE, REPLY_S = 64, 0.4


def measure(scratch):
    with ProcessPoolExecutor(2) as pool:
        for is_sampled in (False, True):
            for count, drop in ((40, 0), (200, 0), (40, 0.1), (200, 0.1)):
                one = partial(simulate, count=count, drop=drop, is_sampled=is_sampled)
                found = list(pool.map(one, range(10_000, 10_000 + SIMULATIONS), chunksize=100))
                name = (
                    f"{count} cases, {'sampled' if is_sampled else 'greedy'}, {100 * drop:.0f} points worse: blocked, %"
                )
                rounds, claimed = (
                    statistics.fmean(getattr(e, key) for e in found) for key in ("rounds", "smallest_drop")
                )
                target = {"at_most": 5} if not drop else {"at_least": 90} if count == 200 else {}
                blocked = 100 * statistics.fmean(each.verdict == "worse" for each in found)
                show(name, blocked, f"{rounds:.1f} rounds; says that it catches {100 * claimed:.1f} points", **target)
    install_servers()
    (service := multiprocessing.Process(target=serve, args=(port := free_port(),))).start()
    try:
        with running_alone(servers.postgres, scratch / "postgres") as postgres:
            measure_runs(postgres, f"http://127.0.0.1:{port}", scratch)
    finally:
        service.terminate()


def serve(port):
    """A service that answers so many at once, each in the same time."""

    async def answer(request):
        await request.read()
        async with places:
            await asyncio.sleep(REPLY_S)
        return web.json_response({"choices": [{"message": {"content": "A reply of some length. " * 20}}]})

    places, app = asyncio.Semaphore(AT_ONCE), web.Application()
    app.router.add_post("/{path:.*}", answer)
    web.run_app(app, host="127.0.0.1", port=port, print=None, access_log=None)


def suite_of(count):
    checks = [{"type": "icontains", "value": "reply"}, {"type": "regex", "value": "^A .* length"}]
    return [{"input": f"{number}: " + "A question of some length. " * 40, "assert": checks} for number in range(count)]


class Platform(PlatformHook):
    """With suites in a folder."""

    def __init__(self, database_url, folder):
        super().__init__()
        self.ledger, self._folder = Ledger(database_url), Path(folder)

    def store(self, uri):
        store = FolderStore(self._folder / uri.split("/")[-2])
        store.create_bucket = lambda: None
        return store


def prepare(postgres, url, scratch, count):
    """A candidate that has passed the gate, as `evaluate` finds it."""
    (platform := Platform(database_url := new_database(postgres), scratch)).ledger.migrate(Policy())
    deploy(platform.ledger, admit(platform.ledger, submission_id="new", generation_params={"temperature": 0}))
    with platform.ledger.writing() as db:
        (row := find(db, "new")).status, row.service.url = Status.PENDING, url
        row.stress = row.stress.model_copy(update={"concurrency": AT_ONCE})
    evals.add_suite(platform, RULE.suite, read_suite(json.dumps(suite_of(count)).encode(), ""), PORTAL, None)
    return database_url, scratch


def run(database_url, folder):
    with (platform := Platform(database_url, folder)).ledger.reading() as db:
        job = EvalJob(submission_id="new", against=None, rule=RULE, version=latest(db, RULE.suite).id)
    assert evals.evaluate(platform, job, PORTAL, lambda: False).score == 1


def send_directly(url, count):
    bodies = [
        {"model": "default", "messages": [{"role": "user", "content": each["input"]}]} for each in suite_of(count)
    ]
    with (
        httpx.Client(limits=httpx.Limits(max_keepalive_connections=AT_ONCE)) as http,
        ThreadPoolExecutor(AT_ONCE) as pool,
    ):
        return timed(lambda: list(pool.map(lambda body: http.post(url, json=body).raise_for_status(), bodies)))


def measure_runs(postgres, url, scratch):
    def ours():
        return timed(partial(run, *prepare(postgres, url, scratch, 1000)))

    eventually(lambda: not is_free(httpx.URL(url).port))
    own, direct = medians(ours, partial(send_directly, url, 1000))
    detail = f"{own:.1f} s against {direct:.1f}; the service allows {1000 * REPLY_S / AT_ONCE:.1f}"
    show("1,000 cases, over their requests sent directly", own / direct, detail, at_most=1.2)
    small, large = (
        whole_process(sys.executable, "-m", __name__, *prepare(postgres, url, scratch, n)) for n in (1000, 10_000)
    )
    detail = f"{large.peak_mb:.0f} MB against {small.peak_mb:.0f}, in {large.seconds:.0f} s"
    show("peak memory at 10,000 cases, over 1,000", large.peak_mb / small.peak_mb, detail, at_most=1.1)


if __name__ == "__main__":
    run(*sys.argv[1:])
