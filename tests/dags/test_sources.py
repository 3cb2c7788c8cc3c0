"""Weights from a team's own bucket and from private repos, under the shipped policies."""

from functools import partial

import pytest

from slipway.client import Action, ApiError, Conversation
from tests.support.adapters import save_adapter
from tests.support.commands import run
from tests.support.stack import QUICK

pytestmark = pytest.mark.usefixtures("tidy")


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
