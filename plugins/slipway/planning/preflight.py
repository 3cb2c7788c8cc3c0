"""Checks a submission's repos and plans its builds, before any pod starts."""

from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

from slipway.chat.example import EXAMPLE_CHAT
from slipway.chat.formatter import DEFAULT_PRESET, NATIVE, Formatter, preset
from slipway.chat.prompts.rendering import render_prompt
from slipway.chat.template_kwargs import DEFAULT_KWARGS
from slipway.checkpoint.adapter.lora import OpenRepo, is_adapter, open_base
from slipway.checkpoint.chat_template import no_chat_template, read_chat_template
from slipway.checkpoint.reader import Checkpoint, read_checkpoint
from slipway.checkpoint.sampling import read_sampling
from slipway.checkpoint.vocabulary import Vocabulary, read_vocabulary
from slipway.checkpoint.weights.quantized import METHODS, method_of
from slipway.core.errors import Code, Owner, SlipwayError
from slipway.core.findings import Finding, refusal
from slipway.core.text import list_first
from slipway.hub.repo import Repo, name_field
from slipway.planning.blame import blame_default_reward
from slipway.planning.builds.estimates import plan_build
from slipway.planning.builds.layout import lay_out
from slipway.planning.engine_support import check_family, check_quantized_checkpoint
from slipway.planning.images import has_vision, why_no_images
from slipway.planning.own_defaults import default_window, widen_limits, with_own_defaults
from slipway.planning.plan import BuildPlan, CalibrationSuite, Plan
from slipway.planning.profile_choice import as_adapter, choose_profile, plan_chat_model, wants_calibration, why_merged
from slipway.planning.sizing import pin_sizes
from slipway.settings import Settings
from slipway.submission.generation import GenerationParams
from slipway.submission.intake.mistakes import UNUSED_KWARGS, unknown_special_tokens
from slipway.submission.model import Kind, Profile, Submission

_NOT_CALIBRATED: dict[str, bool | None] = {"calibrate": None, "calibration": None}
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


def run_preflight(
    submission: Submission,
    settings: Settings,
    open_repo: OpenRepo,
    *,
    asked: Submission,
    suite: CalibrationSuite | None = None,
) -> Preflight:
    """Returns the submitter's faults, at most one for each repo. Raises the platform's.

    `submission` has the platform's defaults, and `asked` is as it was submitted. `suite` is its `calibration`.
    """
    planner = _Planner(submission, settings, suite)
    repos: list[tuple[Kind, str | None, str | None]] = [
        ("model", submission.model_repo, submission.model_revision),
        ("reward", submission.reward_repo, submission.reward_revision),
    ]
    builds: list[BuildPlan] = []
    errors = []
    for kind, name, revision in repos:
        if name is None:
            continue
        try:
            with closing(open_repo(name, revision or "main")) as repo:
                builds += planner.plan(repo, kind, open_repo)
        except SlipwayError as error:
            if error.code.owner is Owner.PLATFORM:
                raise
            if (blamed := blame_default_reward(name_field(error, kind), asked)) is error:
                errors.append(error)
            elif not errors:
                raise blamed from error
    plan = Plan(submission=planner.submission, builds=tuple(builds))
    if not errors:
        try:
            plan = pin_sizes(planner.finish(plan), settings)
        except SlipwayError as error:
            errors.append(error)
    return Preflight(plan=None if errors else plan, errors=tuple(errors), warnings=tuple(planner.warnings))


class _Planner:
    def __init__(self, submission: Submission, settings: Settings, suite: CalibrationSuite | None) -> None:
        self.submission = submission
        self.warnings: list[Finding] = []
        self._settings, self._suite = settings, suite
        self._chat_model: Checkpoint | None = None
        self._open_params: GenerationParams | None = None

    def plan(self, repo: Repo, kind: Kind, open_repo: OpenRepo) -> list[BuildPlan]:
        if kind == "reward":
            return [self._plan(read_checkpoint(repo, kind), kind)]
        name, revision = self.submission.base_repo, self.submission.base_revision
        with open_base(repo, open_repo, name, revision) as base:
            if not base and (name or revision):
                _refuse_swapped(repo, open_repo, name, revision)
                message = f"{repo.name} is not an adapter, so this is not used. Remove it."
                field = "base_repo" if name else "base_revision"
                self.warnings.append(Finding(code="unused_field", field=field, message=message))
            checkpoint = read_checkpoint(repo, kind, base)
            if base and self._stays_unmerged(checkpoint):
                return self._plan_beside_base(checkpoint)
            return [self._plan(checkpoint, kind)]

    def _stays_unmerged(self, checkpoint: Checkpoint) -> bool:
        if self.submission.placement == "shared" and (why := why_merged(checkpoint, self._settings)):
            message = f"{checkpoint.submitted.name} is merged into its base and gets a service of its own, since {why}."
            self.warnings.append(Finding(code="adapter_merged", field="placement", message=message))
            self.submission = self.submission.model_copy(update={"placement": "dedicated"})
        return self.submission.placement == "shared"

    def _plan_beside_base(self, checkpoint: Checkpoint) -> list[BuildPlan]:
        """It is checked as if it were merged. The base's build is the one that the base would get by itself."""
        profile = self._plan(checkpoint, "model").profile
        self._chat_model = read_checkpoint(checkpoint.repo, "model")
        base = plan_chat_model(self._chat_model, profile, self.submission, self._settings, self._suite)
        merged = plan_chat_model(checkpoint, Profile.NONE, self.submission, self._settings)
        return [base, as_adapter(merged, checkpoint)]

    def finish(self, plan: Plan) -> Plan:
        """Settles what the submission left to the platform. `auto` must wait until the reward model's size is known."""
        assert self._chat_model
        if plan.submission.auto_profile:
            plan = choose_profile(plan, self._chat_model, self._settings, self._suite)
        if self._open_params:
            plan = widen_limits(plan, self._open_params, default_window(self._chat_model), self._settings)
        if plan.submission.profile is not Profile.W4A16:
            return plan.model_copy(update={"submission": plan.submission.model_copy(update=_NOT_CALIBRATED)})
        model = plan.build("model")
        if (
            wants_calibration(plan.submission, self._settings)
            and model.profile is Profile.W4A16
            and not model.calibration
        ):
            why = "One of its layers is too large" if self._chat_model.runs_by_layer else "Its family is not supported"
            message = f"{model.repo} is rounded without calibration. {why} for that."
            self.warnings.append(Finding(code="not_calibrated", field="calibrate", message=message))
        pinned = plan.submission.model_copy(
            update={"calibrate": True} if model.calibration else _NOT_CALIBRATED | {"calibrate": False}
        )
        return plan.model_copy(update={"submission": pinned})

    def _plan(self, checkpoint: Checkpoint, kind: Kind) -> BuildPlan:
        repo = checkpoint.submitted
        vocabulary = read_vocabulary(checkpoint.small_files)
        if kind == "model":
            check_family(checkpoint, self._settings)
        if kind == "model" and checkpoint.compressed:
            check_quantized_checkpoint(checkpoint, self._settings)
        elif method_of(checkpoint.config):  # transformers serves every reward model.
            on_torch = self._settings.model_copy(update={"predictor_engine": "torch"})
            check_quantized_checkpoint(checkpoint, on_torch)
        for repair in checkpoint.repairs:
            self.warnings.append(Finding(code="repaired", field=f"{kind}_repo", message=repair.message))
        profile = Profile.NONE if self.submission.auto_profile else self.submission.profile
        if kind == "model":
            self._chat_model = checkpoint
            build = plan_chat_model(checkpoint, profile, self.submission, self._settings, self._suite)
        else:
            build = plan_build(lay_out(checkpoint, profile), kind)
        template = read_chat_template(checkpoint)
        formatter = self._choose_formatter(checkpoint, template) if checkpoint.dimensions else None
        self._check_tokens(checkpoint, vocabulary, kind, template)
        if kind == "model":
            self._check_images(checkpoint)
        if checkpoint.dimensions and formatter:
            self._fit_window(repo.name, checkpoint.dimensions.window, vocabulary, formatter)
            self.warnings += _layout_warnings(checkpoint, build.profile, profile)
        return build

    def _check_images(self, checkpoint: Checkpoint) -> None:
        if self.submission.images is False or not (why := why_no_images(checkpoint, self.submission, self._settings)):
            return
        message = f"{checkpoint.submitted.name} takes no images, since {why}."
        if self.submission.images:
            raise SlipwayError(Code.INVALID_SUBMISSION, message, "Change that, or leave images out.", field="images")
        if has_vision(checkpoint):
            self.warnings.append(Finding(code="no_images", field="images", message=message))

    def _check_tokens(self, checkpoint: Checkpoint, vocabulary: Vocabulary, kind: Kind, template: str) -> None:
        repo, rows = checkpoint.submitted.name, checkpoint.embeddings
        path = "formatter." if kind == "model" else "reward_formatter."
        texts = {field: text for field, text in self.submission.templates().items() if field.startswith(path)}
        rowless = [token for token, index in vocabulary.added.items() if index >= rows]
        # An added token without an embedding, often a pad token, is harmless unless a template uses it.
        formatter = self.submission.formatter if kind == "model" else self.submission.reward_formatter
        in_use = [template] if formatter and formatter.native and template else texts.values()
        used = [token for token in rowless if any(token in text for text in in_use)]
        if used or max(vocabulary.base.values(), default=0) >= rows:
            tokens = list_first(used) if used else f"{len(vocabulary.base):,} tokens"
            raise SlipwayError(
                Code.INCONSISTENT_REPO,
                f"The tokenizer of {repo} has {tokens}, past the {rows:,} that the model has embeddings for.",
                "Upload the model's own tokenizer, or call `resize_token_embeddings` and save the model again.",
            )
        if rowless:
            message = f"{repo} has no embedding for {list_first(rowless)}. In a message, such a token is plain text."
            self.warnings.append(Finding(code="tokens_without_embeddings", field=f"{kind}_repo", message=message))
        if kind == "model":
            texts["generation_params.stopping_words"] = " ".join(self.submission.generation_params.stopping_words)
        self.warnings += unknown_special_tokens(texts, vocabulary.has, repo)

    def _choose_formatter(self, checkpoint: Checkpoint, template: str) -> Formatter:
        """With it come the defaults of the generation parameters."""
        repo, was_open = checkpoint.submitted.name, self.submission.formatter is None
        formatter = self.submission.formatter or preset(NATIVE if template else DEFAULT_PRESET)
        if formatter.native and not template:
            raise no_chat_template(repo)
        self.submission = self.submission.with_formatter(formatter, self._settings)
        if template and not formatter.native and formatter.templates() == preset().templates():
            message = (
                f"{repo} has a chat template of its own, and {DEFAULT_PRESET} was chosen. Prefer the formatter native."
            )
            self.warnings.append(Finding(code="own_template_unused", field="formatter", message=message))
        if was_open and not self.submission.uses_native and self.submission.chat_template_kwargs != DEFAULT_KWARGS:
            self.warnings.append(UNUSED_KWARGS)
        if self.submission.generation_params.given.keys() != GenerationParams.model_fields.keys():
            self._take_own_defaults(checkpoint)
        return formatter

    def _take_own_defaults(self, checkpoint: Checkpoint) -> None:
        sampling, self._open_params = read_sampling(checkpoint), self.submission.generation_params
        self.submission = with_own_defaults(self.submission, sampling, default_window(checkpoint), self._settings)
        if sampling.ignored:
            message = (
                f"{checkpoint.submitted.name} sets {list_first(sampling.ignored, 6)} for generating. "
                "The engines lack that option or value, so it is left out."
            )
            self.warnings.append(Finding(code="sampling_ignored", field="model_repo", message=message))

    def _fit_window(self, repo: str, window: int, vocabulary: Vocabulary, formatter: Formatter) -> None:
        params = self.submission.generation_params
        room = min(params.max_input_tokens, window - params.max_output_tokens)
        if room < 1:
            message = f"{repo} has a window of {window} tokens, and the reply alone may fill it."
            field = "generation_params.max_output_tokens"
            raise SlipwayError(Code.INVALID_SUBMISSION, message, "Lower max_output_tokens.", field=field)
        cue = render_prompt(EXAMPLE_CHAT, formatter).cue
        # `inspect` measures a native template.
        if vocabulary.count and not formatter.native and (cue_tokens := vocabulary.count(cue.text)) >= room:
            message = f"The response template alone takes {cue_tokens} tokens, and the prompt may have {room}."
            remedy = "Shorten the template, or raise max_input_tokens."
            raise SlipwayError(Code.INVALID_SUBMISSION, message, remedy, field=_INPUT_LIMIT)
        if room < params.max_input_tokens:
            message = f"Lowered from {params.max_input_tokens} to {room}: {repo} has a window of {window} tokens."
            self.warnings.append(Finding(code="input_limit_lowered", field=_INPUT_LIMIT, message=message))
            self.submission = self.submission.with_params(max_input_tokens=room)


def _refuse_swapped(repo: Repo, open_repo: OpenRepo, name: str | None, revision: str | None) -> None:
    """The base alone would be served, without the adapter."""
    try:
        with closing(open_repo(name or repo.name, revision or "main")) as named:
            is_swapped = is_adapter(named)
    except SlipwayError as error:
        if error.code.owner is Owner.PLATFORM:
            raise
        return  # It is not used, so it need not exist.
    if is_swapped:
        message = f"{name} is a LoRA adapter, and {repo.name} is not."
        raise SlipwayError(Code.INVALID_SUBMISSION, message, "Swap model_repo and base_repo.", field="base_repo")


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
