"""From a caller's complaint to a case of a suite, with a real predictor, gateway, ledger and S3."""

import json
import logging
import uuid
from types import SimpleNamespace

import openai
import pytest

from slipway.client import ApiError, TextRule
from slipway.evaluation.suites.cases import CASES_NAME, stored_cases
from slipway.provider.hooks import PlatformHook
from slipway.provider.texts import delete_expired_texts
from tests.support.commands import run, slipway_json
from tests.support.ledger import PORTAL, admit, change_endpoint, deploy
from tests.support.serving import eventually

DISLIKED, ALL = TextRule(keep="disliked"), TextRule(keep="sample", share=1)


@pytest.fixture
def shop(site, resident):
    """An endpoint of its own, its owner, and an app that calls it."""
    PlatformHook().store("s3://slipway-models").create_bucket()  # As the resident's run would have.
    change_endpoint(site.ledger, "promote", name := f"shop-{uuid.uuid4().hex[:8]}", resident.id)
    key = site.door.key(name)
    with site.client_as(PORTAL) as owner, openai.OpenAI(base_url=f"{site.door.first.url}/v1", api_key=key) as app:

        def keep(rule):
            owner.keep_text(name, rule)
            eventually(lambda: ("keeps_text" in app.models.retrieve(name).model_extra) == bool(rule), 20, 0.05)

        def say(text):
            return app.chat.completions.create(model=name, messages=[{"role": "user", "content": text}])

        def rate(answer, rating, **more):
            site.door.post({"id": answer.id, "rating": rating} | more, key, "/v1/feedback").raise_for_status()

        yield SimpleNamespace(name=name, owner=owner, app=app, keep=keep, say=say, rate=rate)


def once_there(read, *arguments):
    def attempt():
        try:
            return read(*arguments)
        except ApiError as error:
            return {404: None}[error.status]

    return eventually(attempt, 30, 0.1)


def objects(minio, prefix=""):
    found = minio.s3.list_objects_v2(Bucket="slipway-models", Prefix=prefix).get("Contents", ())
    return [minio.s3.get_object(Bucket="slipway-models", Key=each["Key"])["Body"].read() for each in found]


def cases_of(site, suite):
    [(uri,)] = site.sql(
        "SELECT uri FROM slipway_suite_versions WHERE name = %s ORDER BY added_at DESC LIMIT 1", [suite]
    )
    return list(stored_cases(PlatformHook().store(uri).read(CASES_NAME).splitlines()))


def test_an_answer_is_found_by_either_id_and_with_text_off_its_prompt_is_nowhere(site, shop, resident, minio, caplog):
    caplog.set_level(logging.INFO)
    answer = shop.say(marker := uuid.uuid4().hex)
    shop.rate(answer, "down", comment="<b>Rude</b>\0")
    found = once_there(shop.owner.request, answer.id)
    code, printed = slipway_json("requests", answer._request_id, env=site.env_as(PORTAL))
    assert (code, printed) == (0, found.model_dump(mode="json"))
    assert (found.key, found.endpoint, found.submission_id, found.status) == (shop.name, shop.name, resident.id, 200)
    assert (found.input_tokens, found.output_tokens) == (answer.usage.prompt_tokens, answer.usage.completion_tokens)
    assert (found.rating, found.comment, found.has_text) == ("down", "<b>Rude</b>\\x00", False)
    assert 0 < found.first_byte_s <= found.seconds
    assert shop.owner.requests(endpoint=shop.name, since="1h", disliked=True) == [found]
    assert (
        shop.owner.requests(endpoint=shop.name, failed=True)
        == shop.owner.requests(endpoint=shop.name, before=found.at)
        == []
    )
    with site.http_as(PORTAL) as http:
        assert "&lt;b&gt;Rude" in http.get(f"/slipway/requests?id={answer.id}", follow_redirects=True).text
        assert found.id in http.get(f"/slipway/requests?endpoint={shop.name}&id=&since=").text
        assert "Requests a minute, up to 1<" in http.get(f"/slipway/endpoints/{shop.name}").text
    eventually(lambda: found.id in caplog.text, 10)
    tables = site.sql("SELECT tablename FROM pg_tables WHERE tablename LIKE 'slipway%'")
    rows = [site.sql(f"SELECT * FROM {table}") for (table,) in tables]
    assert marker not in f"{rows} {caplog.text} {objects(minio)}"


def test_only_a_disliked_answer_is_kept_and_one_action_makes_it_a_case(site, shop, minio):
    shop.keep(DISLIKED)
    liked, unrated, disliked = map(shop.say, ("One", "Two", "<i>Three</i>\u2028"))
    for answer, rating in ((liked, "up"), (disliked, "up"), (disliked, "down")):
        shop.rate(answer, rating)
    text = once_there(shop.owner.kept_text, disliked.id)
    assert (text.chat["messages"][0]["content"], text.reply) == (
        "<i>Three</i>\u2028",
        disliked.choices[0].message.content,
    )
    assert len(objects(minio, f"slipway/texts/{shop.name}/")) == 1
    assert [once_there(shop.owner.request, each.id).has_text for each in (liked, unrated)] == [False, False]
    with site.http_as(PORTAL) as http:
        assert "&lt;i&gt;Three" in http.get(f"/slipway/requests/{disliked.id}").text
        for page in ("endpoints", f"endpoints/{shop.name}", "", "submissions/resident_v1"):
            assert "keeps text" in http.get(f"/slipway/{page}").text, page
    assert "kept" in run("slipway", "endpoints", env=site.env_as("eve")).stdout

    shop.owner.add_suite(shop.name, b"input,expected\nHi,Hello\n", "suite.csv")
    assert shop.owner.add_case(disliked.id, shop.name).cases == 2
    assert list(map(str, cases_of(site, shop.name)[1].assertions)) == [f"not-equals: {text.reply.strip()}"]
    code, suite = slipway_json("evals", "add-case", shop.name, disliked.id, "--contains", "3", env=site.env_as(PORTAL))
    first, added = cases_of(site, shop.name)
    assert (code, suite["cases"], first.question, added.request) == (0, 2, "Hi", text.chat)
    assert list(map(str, added.assertions)) == ["icontains: 3"]


def test_a_sample_has_what_the_client_got_in_each_api_whole_or_streamed(site, shop):
    shop.keep(ALL)
    app, asked = shop.app, {"model": shop.name, "temperature": 0}
    history = [
        {"role": "user", "content": "Weather?"},
        {"role": "assistant", "content": "Where?"},
        {"role": "user", "content": [{"type": "input_text", "text": "Oslo"}]},
    ]
    chunks = list(app.chat.completions.create(messages=history[:1], stream=True, **asked))
    response = app.responses.create(input=history, instructions="Be brief.", **asked)
    streamed = list(app.responses.create(input="Hi", stream=True, **asked))[-1].response
    completion = app.completions.create(prompt="Once", **asked)
    got = {
        chunks[0].id: "".join(each.choices[0].delta.content or "" for each in chunks if each.choices),
        response.id: response.output_text,
        streamed.id: streamed.output_text,
        completion.id: completion.choices[0].text,
    }
    assert {name: once_there(shop.owner.kept_text, name).reply for name in got} == got
    assert all(got.values())
    with pytest.raises(ApiError, match="has no thumb"):
        shop.owner.add_case(response.id, shop.name)
    with pytest.raises(ApiError, match="neither a chat completion"):
        shop.owner.add_case(completion.id, shop.name, expected="upon")
    shop.owner.add_case(response.id, shop.name, expected="Cold")
    said = [each["content"] for each in cases_of(site, shop.name)[0].request["messages"]]
    assert said == ["Be brief.", "Weather?", "Where?", "Oslo"]


def test_nobody_else_sees_a_request_and_not_even_an_admin_its_text(site, shop):
    shop.keep(ALL)
    once_there(shop.owner.kept_text, (answer := shop.say("A secret")).id)
    with site.client_as("eve") as eve, site.http_as("eve") as http:
        assert eve.requests() == []
        assert "Traffic" not in http.get(f"/slipway/endpoints/{shop.name}").text
        assert http.get(f"/slipway/requests/{answer.id}").status_code == 404
        for status, attempt in (
            (404, lambda: eve.request(answer.id)),
            (404, lambda: eve.kept_text(answer.id)),
            (404, lambda: eve.add_case(answer.id, "eves", expected="x")),
            (403, lambda: eve.requests(endpoint=shop.name)),
            (403, lambda: eve.keep_text(shop.name, None)),
            (403, lambda: site.client.keep_text(shop.name, DISLIKED)),
            (403, lambda: site.client.kept_text(answer.id)),
            (403, lambda: site.client.add_case(answer.id, "admins", expected="x")),
        ):
            with pytest.raises(ApiError) as refused:
                attempt()
            assert refused.value.status == status
        with site.http_as("admin", "ADMIN") as admin:
            assert "A secret" not in admin.get(f"/slipway/requests/{answer.id}").raise_for_status().text

        change_endpoint(site.ledger, "delete", shop.name)
        hers = deploy(site.ledger, admit(site.ledger, user="eve"))
        change_endpoint(site.ledger, "promote", shop.name, hers.submission_id, user="eve")
        assert (eve.requests(endpoint=shop.name), eve.endpoint(shop.name).keeps_text) == ([], None)
        with pytest.raises(ApiError, match="no such request"):
            eve.kept_text(answer.id)


@pytest.mark.parametrize("ending", ["its time", "turned off", "the endpoint"])
def test_kept_text_is_deleted(site, shop, minio, ending):
    shop.keep(ALL)
    once_there(shop.owner.kept_text, (answer := shop.say("Hi")).id)
    delete_expired_texts(PlatformHook())
    [stored] = objects(minio, prefix := f"slipway/texts/{shop.name}/")
    assert json.loads(stored)["format_version"] == 1
    site.sql("UPDATE slipway_texts SET kept_at = now() - interval '25 hours' WHERE endpoint = %s", [shop.name])
    if ending == "the endpoint":
        change_endpoint(site.ledger, "delete", shop.name)
    else:
        shop.keep(TextRule(keep="disliked", days=1) if ending == "its time" else None)
    assert not shop.owner.request(answer.id).has_text
    delete_expired_texts(PlatformHook())
    assert objects(minio, prefix) == site.sql("SELECT * FROM slipway_texts WHERE endpoint = %s", [shop.name]) == []


def test_lists_filter_by_a_label_and_pages_show_it_as_text(site, admin):
    labels = {"commit": "1f0c9e2", "run": "<b>a=b</b>"}
    ticket = admit(site.ledger, labels=labels)
    admit(site.ledger, labels={"commit": "other"})
    assert site.client.report(ticket.submission_id).submission.labels == labels
    assert [each.labels for each in site.client.submissions(label="run=<b>a=b</b>").submissions] == [labels]
    assert [each.run_id for each in site.client.runs(label="commit=1f0c9e2").runs] == [ticket.run_id]
    assert len(site.client.submissions(label="commit").submissions) == 2
    for page in ("?label=commit", f"submissions/{ticket.submission_id}"):
        assert "&lt;b&gt;a=b" in admin.get(f"/slipway/{page}").text
