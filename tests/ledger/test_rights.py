import pytest

from slipway.core.dag_ids import SCALE_DAG, TEARDOWN_DAG
from slipway.core.refusals import NotAllowedError
from slipway.core.replicas import Replicas
from slipway.core.submission import Submission
from slipway.ledger import admission, cleanup, endpoint_queries, reports, scaling
from slipway.settings import Settings
from tests.support.ledger import admit, change_endpoint, clean_up, deploy, new_run, withdraw

OWNERS = Settings(owners_only=True, admins=["root"])


def redeploy(ledger, ticket, user, settings):
    clean_up(ledger, withdraw(ledger, ticket, user="ada", force=True))
    admit(ledger, settings, user, submission_id="hers", endpoint="chat")


def displace(ledger, _, user, settings):
    deploy(ledger, admit(ledger, user=user, submission_id=user))
    change_endpoint(ledger, "promote", "chat", user, user=user, settings=settings)


def cancel(ledger, _, user, settings):
    run_id = admit(ledger, user="ada").run_id
    cleanup.cancel(ledger, new_run(ledger, TEARDOWN_DAG, user), run_id, settings)


CHANGES = {
    "teardown": lambda ledger, ticket, user, settings: withdraw(
        ledger, ticket, user=user, settings=settings, force=True
    ),
    "redeploy": redeploy,
    "scale": lambda ledger, _, user, settings: scaling.scale(
        ledger, new_run(ledger, SCALE_DAG, user), "hers", Replicas(), settings
    ),
    "promote": lambda ledger, _, user, settings: change_endpoint(
        ledger, "promote", "new", "hers", user=user, settings=settings
    ),
    "displace": displace,
    "displace by field": lambda ledger, _, user, settings: admit(ledger, settings, user, endpoint="chat"),
    "delete": lambda ledger, _, user, settings: change_endpoint(ledger, "delete", "chat", user=user, settings=settings),
    "cancel": cancel,
}


@pytest.mark.parametrize("change", CHANGES)
def test_with_the_setting_only_the_submitter_and_the_admins_may_change_a_submission(ledger, change):
    ticket = deploy(ledger, admit(ledger, user="ada", submission_id="hers", endpoint="chat"))
    assert reports.submission_report(ledger, "hers").submitted_by == "ada"
    with pytest.raises(NotAllowedError, match="belongs to ada"):
        CHANGES[change](ledger, ticket, "eve", OWNERS)
    assert endpoint_queries.endpoint_row(ledger, "chat").submission_id == "hers"
    CHANGES[change](ledger, ticket, "root", OWNERS)


@pytest.mark.parametrize(
    ("user", "settings"), [("ada", OWNERS), ("root", OWNERS), ("eve", Settings()), (None, Settings())]
)
def test_who_may_tear_it_down(ledger, user, settings):
    ticket = deploy(ledger, admit(ledger, user="ada"))
    assert clean_up(ledger, withdraw(ledger, ticket, user=user, settings=settings)).status == "torndown"


def test_a_submission_with_no_known_submitter_is_not_anyones_who_is_unknown_too(ledger):
    with pytest.raises(NotAllowedError):
        withdraw(ledger, admit(ledger), settings=OWNERS)


def test_a_stranger_cannot_overtake_the_submitters_requests(ledger):
    waiting = new_run(ledger, user="ada")
    with pytest.raises(Exception, match="There is no hers"):
        cleanup.withdraw(ledger, new_run(ledger, TEARDOWN_DAG, "eve"), "hers", keep_builds=False, settings=OWNERS)
    deploy(
        ledger, admission.admit(ledger, waiting, Submission(model_repo="acme/chat", submission_id="hers"), (), OWNERS)
    )
    teardown = new_run(ledger, TEARDOWN_DAG, "ada")
    with pytest.raises(NotAllowedError):
        admit(ledger, OWNERS, "eve", submission_id="hers")
    ticket = cleanup.withdraw(ledger, teardown, "hers", keep_builds=False, settings=OWNERS)
    assert clean_up(ledger, ticket).status == "torndown"
