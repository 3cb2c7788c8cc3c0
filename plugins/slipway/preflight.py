"""Checks a submission's repos and plans its builds, before any pod starts."""

import gc
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import NamedTuple

from slipway.builds.layout import lay_out
from slipway.builds.planning import plan_build
from slipway.checkpoint.adapter import OpenRepo, open_base
from slipway.checkpoint.chat_template import has_chat_template, no_chat_template
from slipway.checkpoint.description import Checkpoint, read_checkpoint
from slipway.checkpoint.quantized import METHODS, method_of
from slipway.checkpoint.vocabulary import Vocabulary, read_vocabulary
from slipway.choosing import choose_profile, plan_chat_model, wants_calibration
from slipway.cluster.sizing import check_quantized_checkpoint, pin_sizes
from slipway.core.errors import Code, Owner, SlipwayError, default_reward_error
from slipway.core.findings import Finding, refusal
from slipway.core.plan import BuildPlan, Kind, Plan
from slipway.core.submission import Profile, Submission
from slipway.core.text import list_first
from slipway.hub.repo import Repo
from slipway.intake.warnings import unknown_special_tokens
from slipway.prompts.example import EXAMPLE
from slipway.prompts.presets import DEFAULT_PRESET, preset
from slipway.prompts.rendering import render_prompt
from slipway.settings import Settings

_INPUT_LIMIT = "generation_params.max_input_tokens"


class Preflight(NamedTuple):
    plan: Plan | None
    errors: tuple[SlipwayError, ...]
    warnings: tuple[Finding, ...]

    def accepted(self) -> Plan:
        """The plan. Raises the refusal if there are errors."""
        if self.plan is None:
            raise self.errors[0] if len(self.errors) == 1 else refusal(list(map(Finding.of, self.errors)))
        return self.plan


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """A large model's tensors make a million objects and no garbage. Collecting meanwhile doubles the time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@_without_garbage_collection()
def run_preflight(submission: Submission, settings: Settings, open_repo: OpenRepo) -> Preflight:
    """Returns the submitter's faults, at most one for each repo. Raises the platform's."""
    planner = _Planner(submission, settings)
    repos: list[tuple[Kind, str | None, str | None]] = [
        ("model", submission.model_repo, submission.model_revision),
        ("reward", submission.reward_repo, submission.reward_revision),
    ]
    builds, errors = [], []
    for kind, name, revision in repos:
        if name is None:
            continue
        try:
            with closing(open_repo(name, revision or "main")) as repo:
                builds.append(planner.plan(repo, kind, open_repo))
        except SlipwayError as error:
            if error.code.owner is Owner.PLATFORM:
                raise
            error.field = error.field or f"{kind}_repo"
            if kind == "model" or name != settings.default_reward_repo:
                errors.append(error)
            elif not errors:
                raise default_reward_error(error) from error
    plan = Plan(submission=planner.submission, builds=tuple(builds))
    if not errors:
        try:
            plan = pin_sizes(planner.finish(plan), settings)
        except SlipwayError as error:
            errors.append(error)
    return Preflight(plan=None if errors else plan, errors=tuple(errors), warnings=tuple(planner.warnings))


class _Planner:
    def __init__(self, submission: Submission, settings: Settings) -> None:
        self.submission = submission
        self.warnings: list[Finding] = []
        self._settings = settings
        self._chat_model: Checkpoint | None = None

    def plan(self, repo: Repo, kind: Kind, open_repo: OpenRepo) -> BuildPlan:
        if kind == "reward":
            return self._plan(read_checkpoint(repo, kind), kind)
        name, revision = self.submission.base_repo, self.submission.base_revision
        with open_base(repo, open_repo, name, revision) as base:
            if not base and (name or revision):
                message = f"{repo.name} is not an adapter, so this is not used. Remove it."
                field = "base_repo" if name else "base_revision"
                self.warnings.append(Finding(code="unused_field", field=field, message=message))
            return self._plan(read_checkpoint(repo, kind, base), kind)

    def finish(self, plan: Plan) -> Plan:
        """Settles what the submission left to the platform. `auto` must wait until the reward model's size is known."""
        assert self._chat_model
        if plan.submission.auto_profile:
            plan = choose_profile(plan, self._chat_model, self._settings)
        if plan.submission.profile is not Profile.W4A16:
            return plan.model_copy(update={"submission": plan.submission.model_copy(update={"calibrate": None})})
        model = plan.build("model")
        if (
            wants_calibration(plan.submission, self._settings)
            and model.profile is Profile.W4A16
            and not model.calibration
        ):
            why = "One of its layers is too large" if self._chat_model.runs_by_layer else "Its family is not supported"
            message = f"{model.repo} is rounded without calibration. {why} for that."
            self.warnings.append(Finding(code="not_calibrated", field="calibrate", message=message))
        pinned = plan.submission.model_copy(update={"calibrate": bool(model.calibration)})
        return plan.model_copy(update={"submission": pinned})

    def _plan(self, checkpoint: Checkpoint, kind: Kind) -> BuildPlan:
        repo = checkpoint.submitted
        vocabulary = read_vocabulary(checkpoint.tokenizer_repo)
        if kind == "model" and checkpoint.compressed:
            check_quantized_checkpoint(repo.name, str(method_of(checkpoint.config)), self._settings)
        elif method_of(checkpoint.config):  # transformers serves every reward model.
            on_torch = self._settings.model_copy(update={"predictor_engine": "torch"})
            check_quantized_checkpoint(repo.name, str(method_of(checkpoint.config)), on_torch)
        for repair in checkpoint.repairs:
            self.warnings.append(Finding(code="repaired", field=f"{kind}_repo", message=repair.message))
        profile = Profile.NONE if self.submission.auto_profile else self.submission.profile
        if kind == "model":
            self._chat_model, build = checkpoint, plan_chat_model(checkpoint, profile, self.submission, self._settings)
        else:
            build = plan_build(lay_out(checkpoint, profile), kind)
        self._check_tokens(checkpoint, vocabulary, kind)
        if checkpoint.dimensions:
            self._check_formatter(checkpoint)
            self._fit_window(repo.name, checkpoint.dimensions.window, vocabulary)
            self.warnings += _layout_warnings(checkpoint, build.profile, profile)
        return build

    def _check_tokens(self, checkpoint: Checkpoint, vocabulary: Vocabulary, kind: Kind) -> None:
        repo, rows = checkpoint.submitted.name, checkpoint.embeddings
        path = "formatter." if kind == "model" else "reward_formatter."
        texts = {field: text for field, text in self.submission.templates().items() if field.startswith(path)}
        rowless = [token for token, index in vocabulary.added.items() if index >= rows]
        # An added token without an embedding, often a pad token, is harmless unless a template uses it.
        used = [token for token in rowless if any(token in text for text in texts.values())]
        if used or max(vocabulary.base.values(), default=0) >= rows:
            tokens = list_first(used) if used else f"{len(vocabulary.base):,} tokens"
            raise SlipwayError(
                Code.INCONSISTENT_REPO,
                f"The tokenizer of {repo} has {tokens}, past the {rows:,} that the model has embeddings for.",
                "Upload the model's own tokenizer, or call `resize_token_embeddings` and save the model again.",
            )
        if rowless:
            message = f"{repo} has no embedding for {list_first(rowless)}. Prompts are served without such tokens."
            self.warnings.append(Finding(code="tokens_without_embeddings", field=f"{kind}_repo", message=message))
        if kind == "model":
            texts["generation_params.stopping_words"] = " ".join(self.submission.generation_params.stopping_words)
        self.warnings += unknown_special_tokens(texts, vocabulary.has, repo)

    def _check_formatter(self, checkpoint: Checkpoint) -> None:
        repo, formatter, has_own = checkpoint.submitted.name, self.submission.formatter, has_chat_template(checkpoint)
        if formatter.native and not has_own:
            raise no_chat_template(repo)
        if has_own and not formatter.native and formatter.templates() == preset().templates():
            message = f"{repo} has a chat template of its own, and gets {DEFAULT_PRESET}. Set formatter to native."
            self.warnings.append(Finding(code="own_template_unused", field="formatter", message=message))

    def _fit_window(self, repo: str, window: int, vocabulary: Vocabulary) -> None:
        params = self.submission.generation_params
        room = min(params.max_input_tokens, window - params.max_output_tokens)
        if room < 1:
            message = f"{repo} has a window of {window} tokens, and the reply alone may fill it."
            field = "generation_params.max_output_tokens"
            raise SlipwayError(Code.INVALID_SUBMISSION, message, "Lower max_output_tokens.", field=field)
        cue = render_prompt(EXAMPLE, self.submission.formatter).cue
        # `inspect` measures a native template.
        if (
            vocabulary.count
            and not self.submission.formatter.native
            and (cue_tokens := vocabulary.count(cue.text)) >= room
        ):
            message = f"The response template alone takes {cue_tokens} tokens, and the prompt may have {room}."
            remedy = "Shorten the template, or raise max_input_tokens."
            raise SlipwayError(Code.INVALID_SUBMISSION, message, remedy, field=_INPUT_LIMIT)
        if room < params.max_input_tokens:
            message = f"Lowered from {params.max_input_tokens} to {room}: {repo} has a window of {window} tokens."
            self.warnings.append(Finding(code="input_limit_lowered", field=_INPUT_LIMIT, message=message))
            lowered = params.model_copy(update={"max_input_tokens": room})
            self.submission = self.submission.model_copy(update={"generation_params": lowered})


def _layout_warnings(checkpoint: Checkpoint, built: Profile, asked: Profile) -> Iterator[Finding]:
    repo = checkpoint.submitted.name
    if built is not asked and checkpoint.compressed:
        message = (
            f"{repo} is quantized already, as {METHODS[str(method_of(checkpoint.config))]}, so it is stored as it is."
        )
        yield Finding(code="already_quantized", field="profile", message=message)
    elif built is not asked:
        message = f"{repo} is of a kind that cannot be quantized rightly, so it is stored unquantized."
        yield Finding(code="not_quantized", field="profile", message=message)
    if checkpoint.unused and not checkpoint.compressed:
        message = (
            f"The model has no use for {list_first(list(checkpoint.unused))} in {repo}, so the build leaves that out."
        )
        yield Finding(code="unused_weights", field="model_repo", message=message)
