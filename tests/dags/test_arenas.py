"""A sweep's variants battle in the sandbox."""

import httpx
import pytest

from slipway.core.dags import JUDGE_DAG
from tests.support.callers import calling
from tests.support.gateway import chat
from tests.support.serving import eventually

pytestmark = [pytest.mark.usefixtures("tidy"), pytest.mark.second_sandbox]


def test_the_worst_variants_are_retired_and_the_best_is_promoted_through_a_canary(stack, plain, tiny):
    old = stack.deploy(tiny, endpoint="tuned", placement="shared", best_of=1, temperature=0, stopping_words=[])
    code, variants = stack.command(
        "resubmit", old.submission_id, "--sweep", "max_output_tokens=2,6,12", "--arena", "tuning", "--wait"
    )
    worst, middle, best = (each["submission_id"] for each in variants)
    assert (code, {each["service"]["name"] for each in variants}) == (0, {old.service.name})
    assert (
        stack.command("arena", "tuning", "--endpoint", "tuned", "--min-battles", 10)[1]["rules"]["endpoint"] == "tuned"
    )

    with httpx.Client(base_url=f"{stack.exports['SLIPWAY_GATEWAY_URL']}/v1", headers=stack.with_key, timeout=60) as app:
        for number in range(60):  # The longer reply wins.
            battle = app.post("/battles", json=chat("tuning", f"Hello {number}")).raise_for_status().json()
            a, b = (len(battle[side]["content"]) for side in "ab")
            vote = {"id": battle["id"], "winner": "a" if a > b else "b" if b > a else "tie"}
            app.post("/feedback", json=vote).raise_for_status()
        answer = app.post("/chat/completions", json=chat(best)).json()
        app.post("/feedback", json={"id": answer["id"], "rating": "up"}).raise_for_status()

    with calling(stack, "tuned") as calls:
        assert stack.state_at_end(run := stack.trigger(JUDGE_DAG)) == "success", stack.log(run)
        eventually(lambda: stack.client.endpoint("tuned").weights == {best: 100})
    assert (calls.lost, stack.client.endpoint("tuned").canary.state) == ([], "promoted")
    board = stack.command("leaderboard", "tuning")[1]
    assert [(each["submission_id"], each["retired"]) for each in board] == [
        (best, False),
        (middle, True),
        (worst, True),
    ]
    assert board[0]["thumbs"]["up"] == 1
    retired = stack.client.report(worst)
    assert (retired.status, retired.service, "worse than" in retired.arena.retired) == ("inactive", None, True)
    assert [uri for uri in stack.objects() if worst in uri] == []
    assert any(uri.startswith(retired.builds[0].uri) for uri in stack.objects())
    stack.succeed(stack.client.delete_endpoint("tuned"))
