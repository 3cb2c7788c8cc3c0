"""A plan and a ticket, for tests that need no repo."""

from slipway.chat.formatter import preset
from slipway.cluster.objects.manifests import probe_pod
from slipway.core.ticket import Ticket
from slipway.planning.plan import LARGE_BATCH, SMALL_BATCH, BuildPlan, CacheNeed, Plan
from slipway.settings import Settings
from slipway.submission.model import Policy, Submission

TICKET = Ticket(run=1, run_id="run", submission_id="acme-chat_v1", attempt=2)


def small_plan(submission=None, profile="w8a16"):
    submission = submission or Submission(model_repo="acme/chat")
    submission = submission.with_formatter(submission.formatter or preset(), Policy())
    sizes = dict.fromkeys(("source_bytes", "stored_bytes", "parameters", "gpu_bytes"), 10**6)
    build = BuildPlan(kind="model", repo=submission.model_repo, commit="c" * 40, profile=profile, **sizes)
    return Plan(submission=submission, builds=(build,), restricted_repos=())


def cache_need(gpus, size):
    first = {batch.tokens: size for batch in (SMALL_BATCH, LARGE_BATCH)}
    return CacheNeed(gpus=gpus, first_bytes=first, further_bytes=0, block_bytes=1)


def small_pod(name, settings=None):
    """It prints the quantizer's version, and ends."""
    pod = probe_pod(name, "quantizer", "--version", settings or Settings())
    del pod["spec"]["containers"][0]["command"]
    return pod
