"""Whole runs on the sandbox, with a tiny model."""

import shutil
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks.llama import generate_llama
from benchmarks.measuring import show, timed, whole_process
from slipway.client import Action
from slipway.cluster.api import Resource
from slipway.cluster.labels import ROLE, label
from slipway.cluster.mirror import Mirror
from slipway.hub.hub_repo import HubRepo
from slipway.planning.preflight import run_preflight
from slipway.settings import Settings
from slipway.submission.model import Submission
from tests.support.cases import CASES
from tests.support.commands import program
from tests.support.crowd import admin_http, hanging_chats, portal_calls
from tests.support.hub import LocalHub
from tests.support.models import edit_weights, save_model
from tests.support.repos import DOOMED
from tests.support.serving import eventually
from tests.support.stack import SETTINGS, running_stack


def measure(scratch):
    for arguments in (["--help"], ["validate", CASES / "chatml.json"]):
        seconds = statistics.median(whole_process(program("slipway"), *arguments).seconds for _ in range(5))
        show(f"slipway {arguments[0]}, s", seconds, at_most=1)
    tiny = save_model(scratch / "tiny")
    DOOMED["gguf"][0](gguf := shutil.copytree(tiny, scratch / "gguf"))
    with LocalHub() as hub:
        bytes_read(hub, scratch)
        with running_stack(scratch / "sandbox", SETTINGS | {"HF_ENDPOINT": hub.url}) as stack:
            doomed = hub.publish(gguf)
            for stage, conf in (("admit", {"top_k": "many"}), ("preflight", {})):
                known, ended = sorted(refusal(stack, doomed, **conf) for _ in range(3))[1]
                show(f"trigger to a refusal at {stage}, s", known, f"the run ends after {ended:.1f} s", at_most=10)
            plain_s, whole_s, teardown_s = overhead(stack, hub, tiny)
            show("Airflow's overhead in one run, s", plain_s, f"of {whole_s:.1f} s", at_most=15)
            show("teardown, s", teardown_s, at_most=10)
            crowd(stack, hub, tiny, doomed, scratch)
            queue(stack, hub, tiny, doomed)
        with running_stack(scratch / "production", SETTINGS | {"HF_ENDPOINT": hub.url}, production=True) as stack:
            seconds, _, teardown_s = overhead(stack, hub, tiny)
            detail = f"{seconds:.1f} against {plain_s:.1f} s; teardown {teardown_s:.1f} s"
            show("overhead under --production, over the plain sandbox's", seconds / plain_s, detail, at_most=2)
            many_callers(stack, hub, tiny)


def bytes_read(hub, scratch):
    for size in ("0.11B", "1.1B"):
        repo = hub.publish(generate_llama(scratch / size, size))
        asked = Submission(model_repo=repo.name)
        found = run_preflight(asked, Settings(), partial(HubRepo, endpoint=hub.url), asked=asked)
        show(
            f"preflight of {size}: kB read",
            repo.bytes_read / 1e3,
            f"of {found.plan.builds[0].source_bytes / 1e6:.0f} MB",
        )
        shutil.rmtree(repo.folder)


def refusal(stack, repo, **conf):
    started = time.perf_counter()
    run = stack.submit(repo, **conf)
    eventually(lambda: stack.client.run_report(run.run_id).failure)
    known = time.perf_counter() - started
    stack.state_at_end(run)
    return known, time.perf_counter() - started


def overhead(stack, hub, tiny):
    pods = Mirror(stack.cluster, stack.cluster.path(Resource.POD), lambda _: None)
    overheads, teardowns = [], []
    for _ in range(3):
        last = started = time.perf_counter()
        run, in_pods = stack.submit(hub.publish(tiny)), 0
        with ThreadPoolExecutor() as pool:
            ended = pool.submit(stack.state_at_end, run)
            while not ended.done():
                time.sleep(0.05)
                now = time.perf_counter()
                in_pods, last = in_pods + (now - last) * any(map(is_at_work, (pods.objects or {}).values())), now
        report = stack.end(run)
        assert report.status == "deployed", report.failure
        overheads.append((last - started - in_pods - sum(report.stress.latencies_s), last - started))
        teardowns.append(timed(lambda r=report: stack.state_at_end(stack.client.act(r.submission_id, Action.TEARDOWN))))
    pods.close()
    return *sorted(overheads)[1], statistics.median(teardowns)


def many_callers(stack, hub, tiny):
    """Airflow's own API, idle and under load."""
    submission_id = stack.deploy(hub.publish(tiny)).submission_id
    with admin_http(stack) as http, admin_http(stack) as other:

        def probe():
            return timed(lambda: other.get("/api/v2/dags").raise_for_status())

        idle = statistics.median(probe() for _ in range(21))
        with hanging_chats(stack, http, submission_id, 50), ThreadPoolExecutor() as pool:
            hanging, loaded, started = statistics.median(probe() for _ in range(21)), [], time.perf_counter()
            calls = pool.submit(portal_calls, http, submission_id)
            while not calls.done():
                loaded.append(probe())
            seconds = time.perf_counter() - started
    assert calls.result() == [200, 404, 404, 409] * 50
    show("Airflow's API while 50 chats hang, over idle", hanging / idle, f"idle {idle * 1e3:.0f} ms", at_most=2)
    median = statistics.median(loaded)
    detail = f"median {median * 1e3:.0f} ms, slowest {max(loaded):.1f} s; all 200 answered in {seconds:.1f} s"
    show("the same amid 200 portal calls", median / idle, detail, at_most=10)


def is_at_work(pod):
    """An inspector or a quantizer until it ends, and a predictor until it is ready."""
    if label(pod, ROLE) != "predictor":
        return pod["status"]["phase"] in ("Pending", "Running")
    return not pod["status"].get("containerStatuses", [{}])[0].get("ready")


def crowd(stack, hub, tiny, doomed, scratch):
    edit_weights(
        nan := shutil.copytree(tiny, scratch / "nan"), lambda tensors: tensors["lm_head.weight"].fill_(float("nan"))
    )
    popular = hub.publish(tiny)
    wanted = [
        *[(popular, {}, None)] * 6,
        *((hub.publish(tiny), {}, None) for _ in range(3)),
        *[(popular, {"max_latency_s": 1e-6}, "too_slow")] * 2,
        *[(hub.publish(nan), {}, "bad_weights")] * 2,
        *[(doomed, {}, "unsupported_weights")] * 4,
        *[(popular, {"best_of": 0}, "invalid_submission")] * 3,
    ]
    started = time.perf_counter()
    with ThreadPoolExecutor(len(wanted)) as pool:
        runs = list(pool.map(lambda each: stack.submit(each[0], **each[1]), wanted))
    reports = list(map(stack.end, runs))
    seconds = time.perf_counter() - started
    ids = [report.submission_id for report in reports if report.submission_id]
    assert [report.failure and report.failure.code for report in reports] == [code for _, _, code in wanted]
    assert len(set(ids)) == len(ids) == 17
    assert stack.leaks() == []
    stack.tear_down()
    assert (stack.leaks(), stack.objects()) == ([], [])
    show("20 submissions at once, s", seconds, "distinct ids, the right end for each, nothing leaked")


def queue(stack, hub, tiny, doomed):
    with stack.node_full():
        for _ in range(50):
            stack.submit(hub.publish(tiny))
        amid = refusal(stack, doomed)[0]
        deferred = partial(
            stack.airflow, "GET", "dags/deploy_submission/dagRuns/~/taskInstances", state="deferred", limit=1
        )
        eventually(lambda: deferred()["total_entries"] == 50, 600, 2)
        seconds = statistics.median(refusal(stack, doomed)[0] for _ in range(3))
        show(
            "a refusal while 50 runs wait for a full node, s", seconds, f"{amid:.0f} s just as they arrived", at_most=10
        )
