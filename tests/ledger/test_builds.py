import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from slipway.core.errors import Code, SlipwayError
from slipway.ledger.submissions import admission, builds, cleanup
from tests.support.ledger import SETTINGS, admit, claim, deploy, fail, withdraw


def test_one_run_holds_the_lease_until_it_is_no_longer_at_work(ledger):
    first, second = admit(ledger), admit(ledger)
    assert claim(ledger, first).id == claim(ledger, second).id
    assert [builds.take_lease(ledger, ticket, "model") for ticket in (first, second, first)] == [True, False, True]
    fail(ledger, first)
    assert builds.take_lease(ledger, second, "model")


@pytest.mark.extended
def test_a_release_that_races_new_claims_never_deletes_a_claimed_build(ledger):
    """Any order of the transactions, with stale tickets kept in play, and pairs of them truly at once."""

    class Machine(RuleBasedStateMachine):
        tickets = Bundle("tickets")

        def __init__(self):
            super().__init__()
            self.repo, self.given_up, self.deleting = f"acme/{uuid.uuid4().hex[:8]}", set(), {}

        @rule(target=tickets)
        def submit_and_claim(self):
            claim(ledger, ticket := admit(ledger, model_repo=self.repo))
            return ticket

        @rule(ticket=tickets, code=st.sampled_from([None, Code.TOO_SLOW, Code.NO_CAPACITY]))
        def deploy_or_fail(self, ticket, code):
            with suppress(SlipwayError):
                fail(ledger, ticket, code) if code else deploy(ledger, ticket)

        @rule(target=tickets, ticket=tickets)
        def clear(self, ticket):
            with suppress(SlipwayError):
                claim(ledger, ticket := admission.readmit(ledger, ticket, SETTINGS))
            return ticket

        @rule(target=tickets, ticket=tickets, keep_builds=st.booleans())
        def withdraw_and_release(self, ticket, keep_builds):
            self.release(ticket := withdraw(ledger, ticket, keep_builds))
            return ticket

        @rule(ticket=tickets)
        def release(self, ticket):
            self.deleting[ticket] = cleanup.release(ledger, ticket, SETTINGS)
            self.given_up.update(self.deleting[ticket])

        @rule(target=tickets, ticket=tickets)
        def release_while_another_claims(self, ticket):
            leaving, arriving = withdraw(ledger, ticket), admit(ledger, model_repo=self.repo)
            with ThreadPoolExecutor() as pool:
                for race in [pool.submit(claim, ledger, arriving), pool.submit(self.release, leaving)]:
                    race.result()
            return arriving

        @rule(ticket=tickets)
        def finish(self, ticket):
            if ticket in self.deleting:
                cleanup.finish(ledger, ticket, self.deleting.pop(ticket))

        @invariant()
        def what_was_given_up_is_claimed_by_nobody_and_all_else_by_somebody(self):
            with ledger.engine.connect() as db:
                claimed = "EXISTS (SELECT FROM slipway_claims WHERE build_id = id)"
                query = f"SELECT uri, {claimed} FROM slipway_builds WHERE repo = %s"
                for uri, is_claimed in db.exec_driver_sql(query, (self.repo,)):
                    assert is_claimed != (uri in self.given_up)

    run_state_machine_as_test(Machine, settings=hypothesis_settings(max_examples=25, stateful_step_count=15))
