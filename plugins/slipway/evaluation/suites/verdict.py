"""Judges a candidate's marks on a suite, paired case by case with the incumbent's."""

import math
from collections.abc import Sequence
from datetime import UTC, datetime
from statistics import NormalDist, fmean, pstdev
from typing import NamedTuple

from slipway.core.intervals import wilson_interval
from slipway.evaluation.suites.results import CaseResult, Evaluation, EvalVerdict, SuiteScore
from slipway.submission.model import EvalRule

PASSED, FAILED, REFUSED = "1", "0", "r"
MAX_ROUNDS = 4
DEFAULT_MAX_DROP = 0.05
# One-sided p-values. Any drop counts at the first, and one over the default `max_drop` at the second.
_SHOWN, _LIKELY = 0.01, 0.035
_BEYOND_DOUBT = 0.001
_NINE_IN_TEN = NormalDist().inv_cdf(0.9)
_FIRST_FLIPS = 20


class Marks(NamedTuple):
    submission_id: str
    by_case: Sequence[str]
    """A character for each round."""

    @property
    def scores(self) -> list[float]:
        return [each.count(PASSED) / len(each) for each in self.by_case]

    @property
    def score(self) -> SuiteScore:
        low, high = wilson_interval(mean := fmean(self.scores), len(self.by_case))
        return SuiteScore(
            submission_id=self.submission_id,
            score=round(mean, 6),
            interval=(round(low, 6), round(high, 6)),
            rounds=len(self.by_case[0]),
            refused=sum(REFUSED in each for each in self.by_case),
        )


class _Difference(NamedTuple):
    drop: float
    error: float
    """Its standard error."""
    p_worse: float

    @classmethod
    def of(cls, candidate: Marks, incumbent: Marks) -> "_Difference":
        from scipy.stats import ttest_1samp  # It takes a second to import, which most tasks can do without.

        drops = [theirs - ours for ours, theirs in zip(candidate.scores, incumbent.scores, strict=True)]
        drop = round(fmean(drops), 9)
        if len(set(drops)) == 1:  # The test would divide by zero.
            return cls(drop, 0, 0 if drop > 0 else 1 if drop < 0 else 0.5)
        p_worse = float(ttest_1samp(drops, 0, alternative="greater").pvalue)
        return cls(drop, pstdev(drops) / math.sqrt(len(drops)), p_worse)


def stricter(one: EvalRule, other: EvalRule) -> EvalRule:
    """Of two rules for the same suite."""
    scores = [each.min_score for each in (one, other) if each.min_score is not None]
    drops = [each.max_drop for each in (one, other) if each.max_drop is not None]
    return EvalRule(suite=one.suite, min_score=max(scores, default=None), max_drop=min(drops, default=None))


def is_in_doubt(rule: EvalRule, candidate: Marks, incumbent: Marks | None) -> bool:
    """Whether sampling noise could be deciding it, so that asking again is worth the GPU's time."""
    low, high = candidate.score.interval
    if rule.min_score is not None and high < rule.min_score:
        return False
    if rule.min_score is not None and low < rule.min_score:
        return True
    if incumbent is None or (found := _Difference.of(candidate, incumbent)).p_worse <= _BEYOND_DOUBT:
        return False
    most = DEFAULT_MAX_DROP if rule.max_drop is None else min(rule.max_drop, DEFAULT_MAX_DROP)
    return found.drop + _NINE_IN_TEN * found.error > most


def judge_marks(rule: EvalRule, digest: str, candidate: Marks, incumbent: Marks | None) -> Evaluation:
    own, found = candidate.score, _Difference.of(candidate, incumbent) if incumbent else None
    flips = sorted(
        (each for each in case_results(candidate, incumbent) if each.has_flipped), key=lambda each: each.change > 0
    )
    verdict, reason = _verdict(rule, own.score, found)
    return Evaluation(
        **dict(own),
        **dict(rule),
        digest=digest,
        cases=len(candidate.by_case),
        against=incumbent.score if incumbent else None,
        verdict=verdict,
        reason=reason,
        smallest_drop=_smallest_drop(rule, found, len(candidate.by_case)) if found else None,
        got_worse=sum(each.change < 0 for each in flips),
        got_better=sum(each.change > 0 for each in flips),
        flipped=tuple(flips[:_FIRST_FLIPS]),
        at=datetime.now(UTC),
    )


def case_results(candidate: Marks, incumbent: Marks | None) -> list[CaseResult]:
    theirs = incumbent.scores if incumbent else [None] * len(candidate.by_case)
    pairs = enumerate(zip(candidate.scores, theirs, strict=True), 1)
    return [CaseResult(case=number, score=score, against_score=against) for number, (score, against) in pairs]


def _verdict(rule: EvalRule, score: float, found: _Difference | None) -> tuple[EvalVerdict, str]:
    if rule.min_score is not None and score < rule.min_score:
        return "worse", f"That is under its min_score of {rule.min_score:g}."
    if found is None:
        return "scored", "There was nothing to compare it with."
    behind = f"It is {100 * found.drop:.1f} points behind"
    if rule.max_drop is not None and found.drop > rule.max_drop:
        return "worse", f"{behind}, and its max_drop is {rule.max_drop:g}."
    # In a small suite, an equal model is often over the default by chance alone.
    if found.p_worse <= (_LIKELY if found.drop > DEFAULT_MAX_DROP else _SHOWN):
        return "worse", f"{behind}, which is more than chance explains."
    if 1 - found.p_worse <= _SHOWN:
        return "better", f"It is {-100 * found.drop:.1f} points ahead, which is more than chance explains."
    return "no_worse", f"{behind}, which could be chance." if found.drop > 0 else "It is not behind."


def _smallest_drop(rule: EvalRule, found: _Difference, count: int) -> float:
    """Supposes that cases flip both ways as often as they did here, and that the drop comes on top. All is in cases."""
    noise = max(0, (count * found.error) ** 2 + count * found.drop**2 - count * abs(found.drop))

    def beyond(least: float, deviations: float) -> float:
        """The x that is so many of its own standard deviations, sqrt(noise + x), over `least`."""
        return least + deviations**2 / 2 + deviations * math.sqrt(deviations**2 / 4 + noise + least)

    shown, likely = (beyond(0, NormalDist().inv_cdf(1 - p)) for p in (_SHOWN, _LIKELY))
    over_limit = min(max(likely, count * DEFAULT_MAX_DROP), count * (1 if rule.max_drop is None else rule.max_drop))
    return round(min(1, beyond(min(shown, over_limit), _NINE_IN_TEN) / count), 4)
