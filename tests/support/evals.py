"""Suites of sums, models that know some of them, and simulated evaluations."""

import json
import random
import re
from collections import Counter, defaultdict

from slipway.evaluation.suites.cases import CASES_NAME
from slipway.evaluation.suites.reader import read_suite
from slipway.evaluation.suites.runner import Service, SuiteRun, run_suite
from slipway.evaluation.suites.verdict import MAX_ROUNDS
from slipway.planning.plan import CalibrationSuite
from slipway.serving.access import SUBMISSION
from slipway.storage.store import FolderStore
from slipway.submission.model import EvalRule

RULE = EvalRule(suite="sums")


def sums(count):
    return "".join(json.dumps({"input": f"{n} + 1?", "expected": n + 1}) + "\n" for n in range(1, count + 1)).encode()


def stored_suite(folder, cases, owner="alice"):
    file = read_suite("\n".join(map(json.dumps, cases)).encode(), "cases.jsonl")
    FolderStore(folder).write(CASES_NAME, file.stored)
    return CalibrationSuite(owner=owner, digest=file.digest, uri=str(folder))


def says(exchange, content, **more):
    exchange.reply(200, {"choices": [{"message": {"role": "assistant", "content": content} | more}]})


class Pupils:
    """Answers for any submission. Each gets the cases up to its number right."""

    def __init__(self, **knows):
        self.knows, self.asked, self.fault = knows, Counter(), lambda _exchange, _number: False

    def __call__(self, exchange):
        name = exchange.headers[SUBMISSION]
        number = int(re.match(r"\d+", json.loads(exchange.body)["messages"][-1]["content"])[0])
        if not self.fault(exchange, number):
            self.asked[name] += 1
            says(exchange, str(number + 1) if number <= self.knows[name] else f"<b>{name} does not know")


class RepliesInMemory:
    def __init__(self):
        self.by_submission = defaultdict(dict)

    def marks(self, submission_id):
        return self.by_submission[submission_id]

    def save(self, submission_id, replies):
        marks = self.by_submission[submission_id]
        marks |= {each.case: marks.get(each.case, "") + each.mark for each in replies}


def simulate(seed, count, drop=0.0, *, is_sampled):
    """The product's own verdict on two models, of which the candidate is `drop` worse on average.

    The incumbent scores 0.75. Greedy, a tenth of the cases flip between equal models, half each way.
    Sampled, each case has a chance of passing, and a tenth have another for the candidate.
    The two models' samples are independent.
    """
    rng, replies = random.Random(seed), RepliesInMemory()

    def chance():
        return rng.betavariate(0.6, 0.2) if is_sampled else float(rng.random() < 0.75)

    for number in range(1, count + 1):
        old = chance()
        new = chance() if rng.random() < (0.1 if is_sampled else 0.1 / 0.375) else old
        new *= rng.random() >= drop / 0.75
        for name, own in (("old", old), ("new", new)):
            replies.by_submission[name][number] = "".join("01"[rng.random() < own] for _ in range(MAX_ROUNDS))
    new, old = (Service(name, "", dict, 1, is_sampled) for name in ("new", "old"))
    return run_suite(SuiteRun(RULE, "digest", count, list, replies, new, old))
