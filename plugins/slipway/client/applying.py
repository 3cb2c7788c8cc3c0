"""Makes a fleet match its entries. It goes by what it finds at each turn, so it can be cut off and run again."""

from collections.abc import Callable, Sequence

from slipway.client.client import Client
from slipway.client.declared import Change, Entry, Step, current, next_steps, plan
from slipway.core.dags import Started
from slipway.core.errors import Code, Failure, SlipwayError
from slipway.reports.applied import APPLY_TAG
from slipway.submission.status import Action


class Applying:
    def __init__(self, client: Client, entries: Sequence[Entry], on_step: Callable[[Step], object] = id) -> None:
        self._client, self._entries, self._on_step = client.tagging(APPLY_TAG), entries, on_step
        self.failures: dict[str, Failure] = {}

    def await_earlier(self) -> None:
        """The runs of an `apply` that was cut off go on, and must end before anything can be planned."""
        for run in self._client.unfinished_runs(self._client.applied().user, APPLY_TAG):
            self._client.wait(run)

    def plan(self, *, prune: bool) -> list[Change]:
        return plan(self._entries, self._client.applied(), prune=prune)

    def carry_out(self, changes: Sequence[Change]) -> list[Change]:
        """Returns them with their ids. A model that fails keeps its old version, and stops no other."""
        to_prune, done = {each.name for each in changes if each.action == "remove"}, set[Step]()
        while True:
            due = next_steps(self._entries, fleet := self._client.applied(), to_prune)
            if not (steps := [step for step in due if step.name not in self.failures and step not in done]):
                break
            done.update(steps)  # So it cannot fight for ever with someone who undoes them.
            for step, run in [(step, self._start(step)) for step in steps]:
                self._await(step, run)
        ids = {entry.name: version.submission_id for entry in self._entries if (version := current(entry, fleet))}
        return [each.model_copy(update={"submission_id": ids.get(each.name, each.submission_id)}) for each in changes]

    def _start(self, step: Step) -> Started | SlipwayError:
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

    def _await(self, step: Step, run: Started | SlipwayError) -> None:
        if isinstance(run, SlipwayError):
            self.failures[step.name] = run.at(step.verb)
        elif not (ended := self._client.wait(run)).succeeded:
            unknown = SlipwayError(Code.INTERNAL_ERROR, f"The run {run.run_id} failed.", "Read its log.")
            self.failures[step.name] = ended.report.failure or unknown.at(step.verb)
