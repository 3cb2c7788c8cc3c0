"""Thumbs and battles, through a real gateway pod."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sqlalchemy import text

from slipway.ledger import reports
from slipway.ledger.arenas import arena_queries
from slipway.ledger.serving import canary_queries, endpoint_queries
from slipway.serving.access import REQUEST, TALLY, Tally
from slipway.serving.feedback import Origin
from tests.support.gateway import chat
from tests.support.ledger import SETTINGS, admit, change_endpoint, deploy


def saying(content, name="a-model"):
    def answer(exchange):
        message = {"role": "assistant", "content": content, "reasoning_content": "Hm."}
        body = {"id": f"chatcmpl-{exchange.headers[REQUEST]}", "model": name, "choices": [{"message": message}]}
        exchange.reply(200, body, {TALLY: Tally(7, 3)})

    return answer


def feedback(door, key, **body):
    return door.post(body, key, "/v1/feedback").status_code


def thumbs_of(door, name):
    found = reports.submission_report(door.ledger, name).thumbs
    return found and (found.up, found.down)


def test_only_the_key_that_got_an_answer_rates_it_and_its_last_word_counts(door):
    door.stub("one", saying("Hello"))
    key, other = door.key(), door.key("other")
    through, direct = (door.post(chat(model), key) for model in ("chat", "one"))
    answer_id = through.json()["id"]
    late = Origin(1, 1, 0, 0).answer_id(door.first.routes._routing.current.secret, 1)
    assert [feedback(door, who, id=answer_id, rating="down") for who in (other, None)] == [404, 401]
    assert [feedback(door, key, id=each, rating="down") for each in (late, answer_id[:-1], "", "é\0")] == [404] * 4
    for malformed in ({}, {"rating": "UP"}, {"rating": "up", "winner": "a"}, {"rating": 1}):
        assert feedback(door, key, id=answer_id, **malformed) == 400
    assert thumbs_of(door, "one") is None

    with ThreadPoolExecutor() as pool:
        assert set(pool.map(lambda _: feedback(door, key, id=answer_id, rating="up"), range(6))) == {200}
    assert thumbs_of(door, "one") == (1, 0)
    assert feedback(door, key, id=answer_id, rating="down") == 200
    assert feedback(door, key, id=direct.headers[REQUEST], rating="up") == 200
    at_endpoint = endpoint_queries.endpoint_detail(door.ledger, "chat").thumbs
    assert (thumbs_of(door, "one"), at_endpoint.up, at_endpoint.down) == ((1, 1), 0, 1)
    assert at_endpoint.low == at_endpoint.rate < at_endpoint.high < 1


@given(
    st.builds(Origin, *[st.integers(0, 2**32 - 1)] * 4, st.integers(0, 99), st.integers(0, 2**40 - 1)),
    st.integers(0, 75),
    st.characters(),
)
def test_an_id_holds_its_origin_and_no_other_id_or_key_opens_it(origin, place, character):
    made = origin.answer_id("secret", 7)
    changed = made[:place] + character + made[place + 1 :]
    assert (Origin.read(made, "secret", 7), Origin.read(made, "secret", 8)) == (origin, None)
    assert changed == made or Origin.read(changed, "secret", 7) is None


def test_thumbs_down_roll_a_canary_back(door):
    for name in ("one", "two"):
        door.stub(name, saying(name))
    run, key = change_endpoint(door.ledger, "canary", "chat", "two"), door.key()
    for number in range(400):
        body = door.post(chat("chat", str(number)), key).json()
        rating = "up" if body["choices"][0]["message"]["content"] == "one" else "down"
        assert feedback(door, key, id=body["id"], rating=rating) == 200
    _, step = canary_queries.look(door.ledger, run.run, SETTINGS)
    assert (step.state, "thumbs down" in step.reason) == ("worse", True)


@pytest.fixture
def arena(door):
    for name in ("left_v1", "right_v1"):
        deploy(door.ledger, admit(door.ledger, submission_id=name, arena="ring"))
    door.stub("left_v1", saying("Good", "left_v1"))
    door.battle = lambda key, **more: door.post(chat("ring", **more), key, "/v1/battles")
    door.board = lambda: {each.submission_id: each for each in arena_queries.describe(door.ledger, "ring").leaderboard}
    return door


def test_a_battle_is_blind_and_takes_one_vote_from_its_caller(arena):
    arena.stub("right_v1", saying("Bad", "right_v1"))
    key, other, winners = arena.key(), arena.key("other"), set()
    for _ in range(24):
        battle = (answer := arena.battle(key)).json()
        assert "_v1" not in answer.text + json.dumps(dict(answer.headers))
        assert (battle.keys(), battle["a"].keys()) == ({"id", "a", "b"}, {"role", "content"})
        winner, loser = "ab" if battle["a"]["content"] == "Good" else "ba"
        winners.add(winner)
        assert feedback(arena, other, id=battle["id"], winner=loser) == 404
        assert feedback(arena, key, id=battle["id"], winner="both") == 400
        assert [feedback(arena, key, id=battle["id"], winner=each) for each in (winner, loser)] == [200, 409]
    late = arena.battle(key).json()["id"]
    with arena.ledger.writing() as db:
        db.execute(text("UPDATE slipway_battles SET at = at - interval '25 hours'"))
        assert db.execute(text("SELECT a, a_won, b_won, tied FROM slipway_records")).all() == [("left_v1", 24, 0, 0)]
    assert feedback(arena, key, id=late, winner="a") == 404
    assert (winners, [(name, each.battles) for name, each in arena.board().items()]) == (
        {"a", "b"},
        [("left_v1", 24), ("right_v1", 24)],
    )


@pytest.mark.parametrize(("status", "passed_on"), [(500, 503), (429, 503), (400, 400), (200, 503)])
def test_a_battle_in_which_one_side_fails_counts_for_nobody(arena, status, passed_on):
    arena.stub("right_v1", lambda exchange: exchange.reply(status, {"error": {"message": "Too long."}}))
    answer = arena.battle(arena.key())
    with arena.ledger.reading() as db:
        assert (answer.status_code, db.scalar(text("SELECT count(*) FROM slipway_battles"))) == (passed_on, 0)


def test_a_battle_needs_a_key_to_its_arena_two_members_and_one_whole_reply(arena):
    keys = None, arena.key(owner="eve"), arena.key("narrow", models=["left_v1"])
    assert [arena.battle(key).status_code for key in keys] == [401, 404, 404]
    key = arena.key(models=["ring", "alone"])
    assert [arena.battle(key, **more).status_code for more in ({"stream": True}, {"n": 2})] == [400, 400]
    deploy(arena.ledger, admit(arena.ledger, submission_id="lonely", arena="alone"))
    assert arena.post(chat("alone"), key, "/v1/battles").status_code == 409
