"""Every page, in every status of a submission and in the moments between them."""

import pytest

from slipway.ledger.serving import services
from slipway.ledger.submissions import builds, cleanup, progress
from slipway.submission.status import Status
from tests.support.ledger import MANIFEST, SETTINGS, admit, claim, clean_up, deploy, fail, judged, withdraw
from tests.support.plugin_site import every_route

OTHERS = ("/api/", "/static/", "{request_id}")
PAGES = [path for method, path in every_route() if method == "GET" and not any(each in path for each in OTHERS)]


def moments(ledger, name, placement):
    """Takes a submission through its life, and pauses after each write to the ledger."""

    def submit():
        return admit(ledger, submission_id=name, placement=placement, endpoint=f"to-{name}", arena=f"in-{name}")

    def ending(ticket):
        yield ticket
        cleanup.release(ledger, ticket, SETTINGS)
        yield ticket
        clean_up(ledger, ticket)
        yield ticket

    yield (ticket := submit())
    for step in (
        lambda: claim(ledger, ticket),
        lambda: services.reserve(ledger, ticket, SETTINGS),
        lambda: builds.complete_build(ledger, ticket, "model", MANIFEST, {}),
        lambda: services.start(ledger, ticket),
        lambda: progress.record_stress(ledger, ticket, judged([9]).stress),
    ):
        step()
        yield ticket
    yield from ending(fail(ledger, ticket))
    for keep_builds in (True, False):
        yield (ticket := submit())
        yield deploy(ledger, ticket)
        yield from ending(withdraw(ledger, ticket, keep_builds=keep_builds, force=True))
    yield from ending(withdraw(ledger, submit(), force=True))


@pytest.mark.parametrize("placement", ["dedicated", "shared"])
def test_no_page_fails_at_any_moment_of_a_submissions_life(site, admin, placement):
    statuses = set()
    for number, ticket in enumerate(moments(site.ledger, placement, placement)):
        statuses.add((report := site.client.report(placement)).status)
        for page in (*PAGES, f"/slipway/new?submission={placement}"):
            name = f"{'in' if 'arenas' in page else 'to'}-{placement}"
            url = page.format(submission_id=placement, run_id=ticket.run_id, name=name)
            answer = admin.get(url, follow_redirects=True)
            has_no_endpoint_yet = "/endpoints/" in url and not any(each.status == "deployed" for each in report.history)
            assert answer.status_code == (404 if has_no_endpoint_yet else 200), (number, report.status, url)
    assert statuses == set(Status)
