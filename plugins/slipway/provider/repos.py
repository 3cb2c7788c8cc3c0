"""Opens repos for one user, who gets only what they could read themselves."""

from collections.abc import Iterable
from contextlib import ExitStack

from slipway.accounts.sources import is_for_everyone, require_allowed_prefix
from slipway.cluster.hub_tokens import read_token
from slipway.core.errors import Code, SlipwayError
from slipway.hub.hub_repo import HubRepo
from slipway.hub.repo import REVISION, Repo
from slipway.ledger.accounts import pushes
from slipway.ledger.accounts.teams import rights_of
from slipway.ledger.evals import suites
from slipway.planning.plan import Plan
from slipway.planning.preflight import Preflight, run_preflight
from slipway.provider.hooks import PlatformHook
from slipway.storage.s3 import storage_errors
from slipway.storage.s3_repo import S3Repo
from slipway.submission.intake.repo_names import is_in_s3, pushed_name
from slipway.submission.model import Submission

NO_ACCESS = (Code.REPO_NOT_FOUND, Code.REPO_GATED)


class UsersRepos:
    def __init__(self, platform: PlatformHook, user: str | None) -> None:
        self._platform, self._settings, self._user = platform, platform.settings, user
        self._restricted: set[str] = set()

    def preflight(self, submission: Submission, asked: Submission) -> Preflight:
        suite = None
        if submission.calibration:
            with self._platform.ledger.reading() as db:
                suite = suites.for_calibration(db, submission.calibration, rights_of(db, self._user, self._settings))
        found = run_preflight(submission, self._settings, self.open, asked=asked, suite=suite)
        restricted = {"restricted_repos": tuple(sorted(self._restricted))}
        return found._replace(plan=found.plan and found.plan.model_copy(update=restricted))

    def require_readable(self, names: Iterable[str]) -> None:
        for name in names:
            if is_in_s3(name):
                self._require_allowed(name)
            else:
                self.open(name, "main").close()

    def require_still_readable(self, plan: Plan) -> None:
        """For a retry or a redeploy. A public repo is not asked for again, so that a rollback does not need the Hub."""
        names = {*filter(is_in_s3, plan.commits), *plan.restricted_repos}
        for name in (pushed := set(filter(pushed_name, names))):
            pushes.require_there(self._platform.ledger, name)  # Its owner submitted it, and on-call may retry that.
        self.require_readable(names - pushed)

    def open(self, name: str, revision: str) -> Repo:
        is_shared = is_for_everyone(name, self._settings)
        if is_in_s3(name):
            self._require_allowed(name)
            self._restricted |= set() if is_shared else {name}
            with storage_errors("S3"):
                return S3Repo(name, revision, self._platform.s3.get_conn())
        if is_shared:
            return self._platform.open_repo(name, revision)
        try:
            (public := self._on_hub(name, revision, None)).use_token(self._platform.hub_token)
            return public
        except SlipwayError as error:
            could_help = error.code in NO_ACCESS and error.field != REVISION
            if not (token := could_help and self._user and read_token(self._platform.cluster, self._user)):
                raise
        self._restricted.add(name)
        return self._on_hub(name, revision, token)

    def _require_allowed(self, name: str) -> None:
        if pushed_name(name):
            pushes.require_own(self._platform.ledger, name, self._user, self._settings)
        else:
            require_allowed_prefix(name, self._user, self._settings)

    def _on_hub(self, name: str, revision: str, own_token: str | None) -> HubRepo:
        """Anyone can list a gated repo, so it also reads a file."""
        repo = HubRepo(name, revision, endpoint=self._settings.hub_endpoint, token=own_token, is_own=bool(own_token))
        with ExitStack() as on_error:
            on_error.callback(repo.close)
            sizes = {file: each.size for file, each in repo.files.items() if each.size and file.endswith(".json")}
            if smallest := min(sizes, key=lambda file: sizes[file], default=None):
                repo.read(smallest, 0, min(sizes[smallest], 1 << 20))
            on_error.pop_all()
        return repo
