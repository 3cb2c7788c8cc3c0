"""Makes a fleet match its entries. It goes by what it finds at each turn, so it can be cut off and run again."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from slipway.accounts.rights import team_of
from slipway.client.client import Client
from slipway.client.declared import ApplyStep, Change, Entry, next_steps, plan, pruning_steps, scope_of, within
from slipway.core.dags import Started
from slipway.core.errors import Code, Failure, SlipwayError
from slipway.reports.applied import APPLY_TAG, Applied, apply_tag
from slipway.submission.status import Action


def not_done(what: str, failures: Mapping[str, Failure]) -> Failure:
    """For an entry that is left as it is because others failed."""
    name, cause = next(iter(failures.items()))
    return SlipwayError(cause.code, f"It was not {what}, since {name} failed.", "Mend that, and apply again.").at(
        "apply"
    )


class Applier:
    def __init__(
        self,
        client: Client,
        entries: Sequence[Entry],
        start: Applied,
        *,
        prune: bool = False,
        force: bool = False,
        on_step: Callable[[ApplyStep], object] = id,
    ) -> None:
        """`start` is the fleet as it was read when the command began. Its time orders this among other requests."""
        self._client, self._entries, self._first_look, self._force, self._on_step = (
            client,
            entries,
            start,
            force,
            on_step,
        )
        self._scope, self._number = scope_of(entries, start.user, prune=prune), 0
        self._failures: dict[str, Failure] = {}

    def begin(self) -> None:
        """Stops any earlier `apply` of these models, and waits for the runs that it had started."""
        self._number = self._client.begin_apply(self._scope, self._first_look.at)
        self._client = self._client.tagging(apply_tag(self._number))
        if not self._fleet().overtaken:
            for run in self._client.unfinished_runs(self._first_look.user, APPLY_TAG):
                self._client.wait(run)

    def plan(self) -> list[Change]:
        return plan(self._entries, self._fleet(), prune=self._scope.prunes)

    def carry_out(self, changes: Sequence[Change]) -> list[Change]:
        """Returns what became of them. A model that fails keeps its old version, and stops no other."""
        self._take_all(partial(next_steps, self._entries))
        to_prune = {each.name for each in changes if each.action == "remove"}
        if self._failures:
            self._failures = dict.fromkeys(to_prune, not_done("removed", self._failures)) | self._failures
        else:
            self._take_all(partial(pruning_steps, self._entries, to_prune=to_prune))
        fleet = self._fleet()
        final = {each.name: each for each in plan(self._entries, fleet, prune=False)}
        ended = []
        for change in changes:
            now = final.get(change.name, change)
            change = now if now.action == "held" else change.model_copy(update={"submission_id": now.submission_id})
            failure = self._failures.get(change.name) or fleet.overtaken
            ended.append(change.failed(failure) if failure else change)
        return ended

    def _fleet(self) -> Applied:
        teams = list(filter(None, map(team_of, self._scope.owners)))
        return within(self._scope, self._client.applied(self._number, teams), force=self._force)

    def _take_all(self, steps_for: Callable[[Applied], list[ApplyStep]]) -> None:
        done = set[ApplyStep]()
        while not (fleet := self._fleet()).overtaken:
            if not (
                steps := [step for step in steps_for(fleet) if step.name not in self._failures and step not in done]
            ):
                break
            done.update(steps)  # So it cannot fight for ever with someone who undoes them.
            for step, run in [(step, self._start(step)) for step in steps]:
                self._await(step, run)

    def _start(self, step: ApplyStep) -> Started | SlipwayError:
        self._on_step(step)
        try:
            if step.verb == "delete the endpoint":
                return self._client.delete_endpoint(step.target)
            if step.verb in ("redeploy", "tear down"):
                return self._client.act(step.target, Action.REDEPLOY if step.verb == "redeploy" else Action.TEARDOWN)
            entry = next(each for each in self._entries if each.name == step.name)
            if step.verb == "submit":
                return self._client.submit(entry.conf)
            if step.verb == "scale":
                return self._client.scale(step.target, entry.replicas.min, entry.replicas.max)
            return self._client.promote(step.target, str(entry.asked.endpoint), canary=entry.asked.rollout == "canary")
        except SlipwayError as error:
            return error

    def _await(self, step: ApplyStep, run: Started | SlipwayError) -> None:
        if isinstance(run, SlipwayError):
            self._failures[step.name] = run.at(step.verb)
        elif not (ended := self._client.wait(run)).succeeded:
            unknown = SlipwayError(Code.INTERNAL_ERROR, f"The run {run.run_id} failed.", "Read its log.")
            self._failures[step.name] = ended.report.failure or unknown.at(step.verb)
