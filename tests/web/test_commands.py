"""Commands against the plugin's routes."""

from slipway.client import Client
from slipway.core.dags import DEPLOY_DAG
from slipway.hub.account import account_of
from slipway.submission.intake.validate import validate
from slipway.submission.model import Policy
from slipway.web.api import account_routes
from tests.support.commands import run, slipway_json
from tests.support.ledger import admit, clean_up, fail
from tests.support.serving import serving


def test_chat_takes_an_endpoints_name_and_a_temperature(site, resident):
    code, said = slipway_json("chat", "chat", "Hi", "--temperature", "0", env=site.env_as("admin", "ADMIN"))
    assert (code, len({each["text"] for each in said["candidates"]})) == (0, 1)


def test_submit_takes_a_repos_name_and_a_resubmit_continues_its_series(site):
    def conf_of(*arguments):
        _, started = slipway_json(*arguments, env=site.env_as("ada"))
        return site.airflow("GET", f"dags/{DEPLOY_DAG}/dagRuns/{started['run_id']}")["conf"]

    assert conf_of("submit", "acme/chat") == {"model_repo": "acme/chat"}
    admit(site.ledger, user="ada", submission_id="team_v2")
    asked = validate(conf_of("resubmit", "team_v2"), Policy()).accepted()
    assert admit(site.ledger, user="ada", **dict(asked)).submission_id == "team_v3"


def test_following_logs_ends_with_the_run(site):
    clean_up(site.ledger, fail(site.ledger, admit(site.ledger, submission_id="ended")))
    done = run("slipway", "logs", "ended", "-f", env=site.env_as("ada"))
    assert (done.returncode, done.stdout.count("no longer has this run")) == (0, 1)


def test_compare_takes_the_first_of_a_files_conversations(site, resident, tmp_path):
    (file := tmp_path / "talks.json").write_text('["One", "Two", "Three"]')
    _, compared = slipway_json(
        "compare", *[resident.id] * 2, "--file", file, "--count", "2", env=site.env_as("admin", "ADMIN")
    )
    assert sorted(each["message"] for each in compared["rounds"]) == ["One", "Two"]


def test_a_token_is_not_said_to_work_if_a_mirror_cannot_tell(site, hub, monkeypatch):
    with Client(site.url, token=site.token_as("mia")) as mia:
        assert mia.set_hub_token(hub.token_for("mia")).works is True
        with serving(lambda exchange: exchange.reply(404)) as mirror:
            monkeypatch.setattr(account_routes, "account_of", lambda token, _: account_of(token, mirror))
            done = run("slipway", "hub-token", "check", env=site.env_as("mia"))
    assert (done.returncode, "did not say whether it works" in done.stdout) == (1, True)
