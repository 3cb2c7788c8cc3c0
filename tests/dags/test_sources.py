"""Weights from a team's own bucket and from private repos, under the shipped policies."""

import json
from functools import partial

import httpx
import pytest

from slipway.client import Action, ApiError, Conversation, TextRule
from tests.support.adapters import save_adapter
from tests.support.cases import ROOT
from tests.support.commands import run
from tests.support.gateway import chat
from tests.support.models import edit_json
from tests.support.serving import eventually
from tests.support.stack import QUICK

pytestmark = pytest.mark.usefixtures("tidy")
PLAIN_TEMPLATE = (
    "{% for each in messages %}{{ each.role }}: {{ each.content }}\n{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt }}"
)


def upload(stack, folder, prefix):
    for path in folder.iterdir():
        stack.s3.upload_file(path, "team-models", f"{prefix}/{path.name}")
    return f"s3://team-models/{prefix}"


def test_users_deploy_what_is_theirs_and_nothing_of_anothers(stack, users, hub, tiny_llama, tmp_path):
    ada, eve = users.ada, users.eve
    stack.s3.create_bucket(Bucket="team-models")
    base, look_alike = (upload(stack, tiny_llama, prefix) for prefix in ("ada/base", "adam/base"))
    save_adapter(tmp_path, tiny_llama)
    adapter = upload(stack, tmp_path, "ada/adapter")
    before = stack.s3.list_objects_v2(Bucket="team-models")["Contents"]
    tokens = {name: hub.token_for(name) for name in ("ada", "eve")}
    private = {name: hub.publish(tiny_llama, private=True, readers=(token,)).name for name, token in tokens.items()}
    assert [user.set_hub_token(tokens[name]).account for name, user in vars(users).items()] == ["ada", "eve"]

    # With `shared`, her base and her adapter each get a build, on one pod.
    hers = ada.submit({"model_repo": adapter, "base_repo": base, "placement": "shared"} | QUICK)
    his = eve.submit({"model_repo": private["eve"]} | QUICK)
    from_s3, from_hub = stack.succeed(hers), stack.succeed(his)
    assert {build.repo for build in from_s3.builds} == {base, adapter}
    assert stack.s3.list_objects_v2(Bucket="team-models")["Contents"] == before
    assert (
        ada.chat(from_s3.submission_id, Conversation()).candidates,
        eve.chat(from_hub.submission_id, Conversation()).candidates,
    ) != ((), ())

    assert ada.preflight({"model_repo": private["ada"]} | QUICK).ok
    stack.succeed(ada.submit({"model_repo": private["ada"]} | QUICK))
    for user, repo in ((eve, base), (ada, look_alike), (eve, private["ada"]), (ada, private["eve"])):
        assert not user.preflight({"model_repo": repo} | QUICK).ok
    for attempt in (partial(eve.chat, from_s3.submission_id), partial(ada.chat, from_hub.submission_id)):
        with pytest.raises(ApiError, match="cannot read"):
            attempt(Conversation())
    for user, report in ((eve, from_s3), (ada, from_hub)):
        with pytest.raises(ApiError, match="cannot read"):
            user.act(report.submission_id, Action.RESUBMIT)
    for user, repo, code in ((eve, base, "invalid_submission"), (ada, private["eve"], "repo_not_found")):
        stack.refused_at_once(user.submit({"model_repo": repo} | QUICK), code)
    kept = stack.log(his) + str(stack.on_run("GET", his)) + str(stack.sql("SELECT * FROM slipway_submissions"))
    assert tokens["eve"] not in kept + str(stack.pods())
    assert (ada.remove_hub_token().is_set, ada.hub_token().is_set, eve.hub_token().works) == (False, False, True)
    assert not ada.preflight({"model_repo": private["ada"]} | QUICK).ok


def test_another_airflow_trains_and_ships_a_lora_whose_endpoint_then_keeps_a_disliked_answer(stack, repo, tmp_path):
    (repo / "chat_template.jinja").write_text(PLAIN_TEMPLATE)
    edit_json(repo / "config.json", max_position_embeddings=256)
    edit_json(repo / "tokenizer_config.json", pad_token="</s>")
    login = {"login": "admin", "password": stack.exports["SLIPWAY_AIRFLOW_PASSWORD"]}
    env = {
        "AIRFLOW_HOME": str(tmp_path / "airflow"),
        "AIRFLOW__CORE__DAGS_FOLDER": str(ROOT / "examples/train_and_ship.py"),
        "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
        "AIRFLOW_CONN_SLIPWAY_DEFAULT": json.dumps({"conn_type": "slipway", "host": stack.url} | login),
    }
    conf = {"base": str(repo), "folder": str(tmp_path / "pirate")}
    for command in (("db", "migrate"), ("dags", "test", "train_and_ship", "--conf", json.dumps(conf))):
        done = run("airflow", *command, env=env)
        assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-5000:]
    assert "pirate_v1 serves pirate" in done.stdout + done.stderr
    labels = stack.client.report("pirate_v1").submission.labels
    events = [each["extra"] for each in stack.airflow("GET", "assets/events", order_by="-timestamp")["asset_events"]]
    assert any(
        each.items() >= {"model_name": "pirate_v1", "endpoint": "pirate"}.items() and each["labels"] == labels
        for each in events
    )
    assert list(labels) == ["training_run"]

    def post(path, body):
        return httpx.post(f"{url}/v1/{path}", json=body, headers=stack.with_key, timeout=60).raise_for_status().json()

    def kept():
        return stack.s3.list_objects_v2(Bucket="slipway-models", Prefix="slipway/texts/")["KeyCount"]

    url = stack.client.keep_text("pirate", TextRule(keep="disliked")).url
    # Each connection goes to either pod, and both must have read the rule.
    eventually(
        lambda: all("keeps_text" in httpx.get(f"{url}/v1/models", headers=stack.with_key).text for _ in range(30))
    )
    answer = post("chat/completions", chat("default", max_tokens=4))
    post("feedback", {"id": answer["id"], "rating": "down"})
    eventually(lambda: kept() and stack.client.requests(endpoint="pirate"))
    assert stack.client.kept_text(answer["id"]).reply == answer["choices"][0]["message"]["content"]
    stack.succeed(stack.client.delete_endpoint("pirate"))
    assert kept() == 0
    stack.act("pirate_v1", Action.TEARDOWN)
    stack.sql("UPDATE slipway_pushes SET needed_at = now() - interval '15 days'")
    stack.sweep()
    assert stack.s3.list_objects_v2(Bucket="slipway-models", Prefix="slipway/pushes/")["KeyCount"] == 0


def test_apply_makes_a_fleet_follow_its_folder_and_a_new_commit(stack, tiny, tmp_path):
    file = tmp_path / "fleet.yaml"
    entry = f"model_name: shop\nmodel_repo: {tiny.name}\nendpoint: shop\nmax_input_tokens: 96\nmax_output_tokens: 12\n"

    def apply(*options):
        code, changes = stack.command("apply", tmp_path, *options)
        assert code == 0, changes
        return [tuple(each.values())[:3] for each in changes]

    file.write_text(entry)
    assert apply("--dry-run") == [("shop", "create", None)]
    assert apply() == [("shop", "create", "shop_v1")]
    assert apply() == [("shop", "unchanged", "shop_v1")]
    tiny.commit = "1" * 40
    assert apply() == [("shop", "update", "shop_v2")]
    assert (stack.client.endpoint("shop").previous, stack.client.report("shop_v1").status) == ("shop_v1", "deployed")
    moved = run("slipway", "rollback", "shop", "--wait", env={"SLIPWAY_HOME": str(stack.home.path)}).stdout
    assert ("shop_v1" in moved, "from shop_v2" in moved) == (True, True), moved
    assert apply() == [("shop", "held", "shop_v2")]
    assert stack.client.endpoint("shop").submission_id == "shop_v1"
    file.write_text(entry.replace("shop", "cafe"))
    assert {each[:2] for each in apply("--prune", "--yes")} == {("cafe", "create"), ("shop", "remove")}
    assert [each.name for each in stack.client.endpoints() if each.name in ("shop", "cafe")] == ["cafe"]
    assert {stack.client.report(each).status for each in ("shop_v1", "shop_v2")} == {"torndown"}
    stack.succeed(stack.client.delete_endpoint("cafe"))
