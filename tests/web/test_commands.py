"""Commands against the plugin's routes."""

from slipway.core.dags import DEPLOY_DAG
from slipway.submission.intake.validate import validate
from slipway.submission.model import Policy
from tests.support.commands import run, slipway_json
from tests.support.ledger import admit, clean_up, fail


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
    assert (done.returncode, done.stdout.count("no longer has the run")) == (0, 1)
