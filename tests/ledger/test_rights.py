import pytest

from slipway.core.dags import SCALE_DAG, TEARDOWN_DAG
from slipway.core.errors import Code
from slipway.ledger import reports
from slipway.ledger.serving import endpoint_queries, services
from slipway.ledger.submissions import admission, cleanup
from slipway.serving.service import Replicas
from slipway.settings import Settings
from slipway.submission.model import Submission
from tests.support.ledger import admit, change_endpoint, clean_up, code_of, deploy, new_run, withdraw
from tests.support.refusals import refused_with

OWNERS = Settings(admins=["root"])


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
    "scale": lambda ledger, _, user, settings: services.scale(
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
def test_only_the_submitter_and_the_admins_may_change_a_submission(ledger, change):
    ticket = deploy(ledger, admit(ledger, user="ada", submission_id="hers", endpoint="chat"))
    assert reports.submission_report(ledger, "hers").submitted_by == "ada"
    with refused_with(403, match="belongs to ada"):
        CHANGES[change](ledger, ticket, "eve", OWNERS)
    assert endpoint_queries.endpoint_detail(ledger, "chat").submission_id == "hers"
    CHANGES[change](ledger, ticket, "root", OWNERS)


@pytest.mark.parametrize(
    ("user", "settings"),
    [("ada", OWNERS), ("root", OWNERS), ("eve", Settings(owners_only=False)), (None, Settings(owners_only=False))],
)
def test_who_may_tear_it_down(ledger, user, settings):
    ticket = deploy(ledger, admit(ledger, user="ada"))
    assert clean_up(ledger, withdraw(ledger, ticket, user=user, settings=settings)).status == "torndown"


def test_a_submission_with_no_known_submitter_is_not_anyones_who_is_unknown_too(ledger):
    with refused_with(403):
        withdraw(ledger, admit(ledger, user=None), user=None, settings=OWNERS)


def test_a_stranger_cannot_overtake_the_submitters_requests(ledger):
    waiting = new_run(ledger, user="ada")
    with pytest.raises(Exception, match="There is no hers"):
        cleanup.withdraw(ledger, new_run(ledger, TEARDOWN_DAG, "eve"), "hers", OWNERS, keep_builds=False, force=False)
    deploy(
        ledger, admission.admit(ledger, waiting, Submission(model_repo="acme/chat", submission_id="hers"), (), OWNERS)
    )
    teardown = new_run(ledger, TEARDOWN_DAG, "ada")
    with refused_with(403):
        admit(ledger, OWNERS, "eve", submission_id="hers")
    ticket = cleanup.withdraw(ledger, teardown, "hers", OWNERS, keep_builds=False, force=False)
    assert clean_up(ledger, ticket).status == "torndown"


def test_a_submitter_can_end_their_own_id_before_its_run_has_begun(ledger):
    waiting, submission = new_run(ledger, user="ada"), Submission(model_repo="acme/chat", submission_id="hers")
    with pytest.raises(Exception, match="There is no hers"):
        cleanup.withdraw(ledger, new_run(ledger, TEARDOWN_DAG, "ada"), "hers", OWNERS, keep_builds=False, force=False)
    assert code_of(lambda: admission.admit(ledger, waiting, submission, (), OWNERS)) is Code.CANCELLED


def test_quota_and_bill_go_to_the_user_and_only_admins_and_portals_may_charge_another(ledger):
    settings = Settings(admins=["root"], portals=["shop"], max_live_per_developer=1)

    def charged(user, **fields):
        ticket = admit(ledger, settings, user, **fields)
        return reports.submission_report(ledger, ticket.submission_id).submission.developer_uid

    with refused_with(403, match="may not charge") as raised:
        charged("eve", developer_uid="ada")
    assert raised.value.field == "developer_uid"
    assert [charged("ada"), charged("eve", developer_uid="eve")] == ["ada", "eve"]
    assert [charged("root", developer_uid="a"), charged("shop", developer_uid="b")] == ["a", "b"]
    assert code_of(lambda: charged("ada")) is Code.QUOTA_EXCEEDED
