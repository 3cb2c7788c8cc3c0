"""Suites and their results, as callers see them."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from slipway.core.dags import Conf
from slipway.core.errors import Code, SlipwayError
from slipway.core.frozen import Frozen
from slipway.submission.model import EvalRule, Share, SubmissionId, SuiteName

EvalVerdict = Literal["worse", "no_worse", "better", "scored"]
"""It is only `scored` if there was nothing to compare it with."""


class Suite(Frozen):
    name: str
    cases: int
    digest: str
    owner: str
    judge: str | None
    added_at: datetime
    warnings: tuple[str, ...] = ()
    """About its file, when it is added."""


class EvalRequest(Conf):
    problem = "The conf does not say which submission to test with which suite."
    remedy = 'Give {"submission_id": "…", "suite": "…"}, and perhaps "against", "min_score" and "max_drop".'

    submission_id: SubmissionId
    suite: SuiteName
    against: SubmissionId | None = Field(None, description="A submission's id, or an endpoint's name.")
    min_score: Share | None = None
    max_drop: Share | None = None

    @property
    def rule(self) -> EvalRule:
        return EvalRule(suite=self.suite, min_score=self.min_score, max_drop=self.max_drop)


class SuiteScore(Frozen):
    submission_id: str
    score: float
    """The share of replies that passed."""
    interval: tuple[float, float]
    """Wilson's, at 95%."""
    rounds: int
    """How often each case was asked."""
    refused: int
    """Cases that the service refuses, such as for their length. They count as not passed."""

    @property
    def summary(self) -> str:
        return f"{self.score:.1%} (95% interval: {self.interval[0]:.1%} to {self.interval[1]:.1%})"


class CaseResult(Frozen):
    """Its texts are there only for whoever owns the suite and both submissions."""

    case: int
    """Its place in the suite, from 1."""
    score: float
    against_score: float | None = None
    question: str | None = None
    expected: str | None = None
    reply: str | None = None
    against_reply: str | None = None

    @property
    def change(self) -> float:
        return 0 if self.against_score is None else self.score - self.against_score

    @property
    def has_flipped(self) -> bool:
        return abs(self.change) >= 0.5


class Evaluation(SuiteScore):
    id: int | None = None
    """None from `slipway try`."""
    suite: str
    digest: str
    cases: int
    against: SuiteScore | None
    min_score: float | None
    max_drop: float | None
    """None is the default."""
    verdict: EvalVerdict
    reason: str
    smallest_drop: float | None
    """The smallest drop that this suite would have caught nine times in ten."""
    got_worse: int
    got_better: int
    flipped: tuple[CaseResult, ...]
    """The first of the cases that flipped. Those that got worse come first."""
    at: datetime

    @property
    def sensitivity(self) -> str:
        if not (self.against and self.smallest_drop):
            return ""
        if self.smallest_drop >= self.against.score:
            return f"With {self.cases:,} cases and {self.against.score:.0%} to beat, it can miss even a large drop."
        return f"With {self.cases:,} cases, it catches a drop of {100 * self.smallest_drop:.1f} points or more."

    @property
    def failure(self) -> SlipwayError | None:
        """It names cases by their numbers, since anyone who may read the run sees it."""
        if self.verdict != "worse":
            return None
        against = f", against {self.against.summary} for {self.against.submission_id}" if self.against else ""
        first = ", ".join(str(each.case) for each in self.flipped[:10] if each.change < 0)
        flips = f" Cases that got worse: {self.got_worse:,}, beginning with {first}." if first else ""
        return SlipwayError(
            Code.EVAL_WORSE,
            f"On the suite {self.suite}, {self.submission_id} scores {self.summary}{against}. {self.reason}{flips}",
            f"Read its replies with `slipway evals show {self.submission_id}`, or on its page. "
            f"To ship it anyway, deploy it without `endpoint` and `evals`, "
            f"and promote it with `--skip-eval {self.suite}`.",
            field="evals",
        )
