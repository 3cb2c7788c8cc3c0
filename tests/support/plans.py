"""A plan and a ticket, for tests that need no repo."""

from slipway.chat.formatter import preset
from slipway.core.ticket import Ticket
from slipway.planning.plan import BuildPlan, Plan
from slipway.submission.model import Policy, Submission

TICKET = Ticket(run=1, run_id="run", submission_id="acme-chat_v1", attempt=2)


def small_plan(submission=None, profile="w8a16"):
    submission = submission or Submission(model_repo="acme/chat")
    submission = submission.with_formatter(submission.formatter or preset(), Policy())
    sizes = dict.fromkeys(("source_bytes", "stored_bytes", "parameters", "gpu_bytes"), 10**6)
    build = BuildPlan(kind="model", repo=submission.model_repo, commit="c" * 40, profile=profile, **sizes)
    return Plan(submission=submission, builds=(build,), restricted_repos=())
