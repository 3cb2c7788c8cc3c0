"""Whose fault it is when a submission is too slow on a shared service."""

import pytest

from slipway.core.errors import Code, SlipwayError
from slipway.evaluation.gate.check import Verdict
from slipway.evaluation.gate.sharing import check_amid_neighbours
from slipway.settings import Settings
from tests.support.serving import serving


@pytest.mark.parametrize(
    ("code", "worked_for_others_s", "owner"),
    [(Code.TOO_SLOW, 0, "submitter"), (Code.TOO_SLOW, 3, "platform"), (Code.BAD_REPLIES, 3, "submitter")],
)
def test_only_slowness_while_neighbours_were_busy_is_the_platforms(code, worked_for_others_s, owner):
    totals, found = iter([10, 10 + worked_for_others_s]), Verdict(None, SlipwayError(code, "It failed.", "Mend it."))
    with serving(lambda exchange: exchange.reply(200, {"worked_for_others_s": next(totals)})) as url:
        assert check_amid_neighbours(lambda: found, url, None, Settings()).fault.code.owner == owner
