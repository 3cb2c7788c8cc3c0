"""A submission, and the platform's policy on it."""

import operator
import re
import unicodedata
from enum import StrEnum
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    SerializerFunctionWrapHandler,
    field_serializer,
    model_validator,
)

from slipway.chat.formatter import Formatter
from slipway.chat.template_kwargs import DEFAULT_KWARGS, TemplateKwargs
from slipway.core.frozen import Frozen
from slipway.core.text import listed_names, printable, quote
from slipway.submission.generation import GenerationParams, Integer, Number


class Profile(StrEnum):
    W8A16 = "w8a16"
    W8A8 = "w8a8"
    FP8 = "fp8"
    W4A16 = "w4a16"
    NONE = "none"


Kind = Literal["model", "adapter", "reward"]
"""Which of a submission's builds. One that has an adapter's has its base's as the model's."""
AUTO = "auto"
PROFILE_CHOICES = (*map(str, Profile), AUTO)


def _check_id(value: str) -> str:
    # An id is a Kubernetes label's value, and a segment of S3 keys and URLs.
    if not re.fullmatch(r"[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?", value):
        raise ValueError(
            f"{quote(value)} is not an id. Use up to 63 letters, digits, '-', '_' and '.', "
            "with a letter or digit at each end, or leave it out to have one assigned."
        )
    return value


def _check_label(value: str, of: str) -> str:
    # An endpoint's becomes part of a Kubernetes Service's name.
    if not re.fullmatch(r"[a-z]([a-z0-9-]{0,38}[a-z0-9])?", value):
        raise ValueError(
            f"{quote(value)} is not a valid {of} name. Use up to 40 small letters, digits and '-', "
            "beginning with a letter and not ending with '-'."
        )
    return value


def _check_revision(value: str) -> str:
    if not re.fullmatch(r"\w[\w./+@-]{0,199}", value) or ".." in value:
        raise ValueError(f"{quote(value)} is not a revision. Give a branch, a tag or a commit.")
    return value


def _check_name(value: str) -> str:
    if printable(value) != value or "\n" in value:
        raise ValueError(f"{quote(value)} holds a control character. Use one line of plain text.")
    return unicodedata.normalize("NFC", value)


SubmissionId = Annotated[str, AfterValidator(_check_id)]
EndpointName = Annotated[str, AfterValidator(lambda name: _check_label(name, "endpoint"))]
ArenaName = Annotated[str, AfterValidator(lambda name: _check_label(name, "arena"))]
TeamName = Annotated[str, AfterValidator(lambda name: _check_label(name, "team"))]
SuiteName = Annotated[str, AfterValidator(lambda name: _check_label(name, "suite"))]
Revision = Annotated[str, AfterValidator(_check_revision)]
Name = Annotated[str, Field(max_length=200), AfterValidator(_check_name)]
Share = Annotated[Number, Field(ge=0, le=1)]
MAX_SUITES = 16
MAX_LABELS = 32


def _check_label_name(value: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_./-]{0,62}", value):
        raise ValueError(f"{quote(value)} is not a label's name. Use up to 63 letters, digits, '-', '_', '.' and '/'.")
    return value


Labels = Annotated[
    dict[
        Annotated[str, AfterValidator(_check_label_name)],
        Annotated[Name, BeforeValidator(lambda given: str(given) if type(given) is int else given)],
    ],
    Field(max_length=MAX_LABELS),
]


class EvalRule(Frozen):
    """A suite that a submission must pass. A name alone stands for one with no limits of its own."""

    model_config = Frozen.model_config | {"extra": "forbid"}

    suite: SuiteName
    min_score: Share | None = Field(None, exclude_if=lambda given: given is None)
    max_drop: Share | None = Field(None, exclude_if=lambda given: given is None)

    @model_validator(mode="before")
    @classmethod
    def _read_name(cls, given: object) -> object:
        return {"suite": given.strip()} if isinstance(given, str) else given

    def __str__(self) -> str:
        limits = ", ".join(f"{name} {value:g}" for name, value in self if name != "suite" and value is not None)
        return f"{self.suite} ({limits})" if limits else self.suite


def _each_suite_once(rules: tuple[EvalRule, ...]) -> tuple[EvalRule, ...]:
    if len({rule.suite for rule in rules}) < len(rules):
        raise ValueError("A suite is named twice. Keep one.")
    return rules


EvalRules = Annotated[
    tuple[EvalRule, ...],
    Field(max_length=MAX_SUITES),
    AfterValidator(_each_suite_once),
    BeforeValidator(lambda given: [given] if isinstance(given, dict) else listed_names(given)),
]


class Policy(Frozen):
    """The limits and defaults that the platform sets."""

    max_input_tokens: int = Field(32_768, ge=1, description="The most that a submission may ask for.")
    max_output_tokens: int = Field(4096, ge=1, description="The most that a submission may ask for.")
    max_best_of: int = Field(64, ge=1, description="The most that a submission may ask for.")
    max_latency_s: float = Field(4.0, gt=0, description="The gate's limit, which a submission may lower.")
    replica_limit: int = Field(8, ge=1, description="The most replicas that a submission may ask for.")
    default_formatter: Formatter | None = Field(
        None, description="Of submissions that give none, whatever their repo has: `native`, a preset's name, or JSON."
    )
    default_reward_repo: str | None = Field(None, description="Reward model of submissions that name none.")
    default_reward_revision: str = Field("main", description="Its revision.")
    default_reward_formatter: Formatter | None = Field(
        None, description="Its templates: a preset's name, or JSON. Without one, the submission's own."
    )

    @property
    def ceilings(self) -> dict[str, int]:
        """By generation parameter."""
        limits = {"max_input_tokens": self.max_input_tokens, "max_output_tokens": self.max_output_tokens}
        return limits | {"best_of": self.max_best_of}


class Submission(Frozen):
    model_repo: str = Field(
        description="A model or a LoRA adapter: its Hugging Face repo, as owner/name or its URL; or its s3:// address."
    )
    model_revision: Revision = Field("main", description="A branch, tag or commit.")
    base_repo: str | None = Field(None, description="For a LoRA adapter: its base, if not the one that it names.")
    base_revision: Revision | None = Field(None, description="A branch, tag or commit of that base.")
    profile: Profile = Field(Profile.W8A16, description="How the weights are quantized, or auto.")
    # `profile` is always one that a build can have, so "auto" is kept apart.
    auto_profile: bool = Field(False, exclude_if=operator.not_, description="What `profile: auto` is stored as.")
    calibrate: bool | None = Field(
        None, description="For w4a16: use GPTQ, which is slower and more accurate. Default: true where there is a GPU."
    )
    calibration: SuiteName | None = Field(
        None,
        exclude_if=operator.not_,
        description="For w4a16: a suite of yours, whose conversations it is calibrated on.",
    )
    formatter: Formatter | None = Field(
        None,
        exclude_if=lambda given: given is None,
        description="native, which is the repo's own chat template; a preset's name; or five templates. "
        "Default: native if the repo has a chat template, and otherwise pygmalion.",
    )
    truncate_by_message: bool | None = Field(
        None, exclude_if=lambda given: given is None, description="Held here until preflight has chosen a formatter."
    )
    chat_template_kwargs: TemplateKwargs = Field(
        DEFAULT_KWARGS, description="Variables for a native template, as JSON."
    )
    images: bool | None = Field(
        None,
        exclude_if=lambda given: given is None,
        description="Whether it takes images. False saves GPU memory. Default: true if the model can see.",
    )
    generation_params: GenerationParams = Field(default_factory=GenerationParams)
    reward_repo: str | None = Field(None, description="A sequence classifier that ranks the candidates.")
    reward_revision: Revision | None = Field(None, description="A branch, tag or commit of the reward model.")
    reward_formatter: Formatter | None = Field(None, description="The reward model's preset or templates.")
    max_latency_s: Number | None = Field(None, gt=0, description="Lowers the platform's latency limit, in seconds.")
    endpoint: EndpointName | None = Field(None, description="Promote it to this endpoint once it has passed the gate.")
    rollout: Literal["immediate", "canary"] = Field(
        "immediate", description="How it takes that endpoint's traffic: immediate, or canary."
    )
    evals: EvalRules = Field(
        (), exclude_if=operator.not_, description="Suites of your own tests that it must pass, besides its endpoint's."
    )
    arena: ArenaName | None = Field(
        None, exclude_if=operator.not_, description="It joins this arena once it has passed the gate."
    )
    placement: Literal["dedicated", "shared"] = Field(
        "dedicated", description="dedicated, or shared: on one service with other variants and LoRAs of its model."
    )
    min_replicas: Integer | None = Field(
        None, ge=0, description="Replicas that always run. With 0 it sleeps when idle. Default: the platform's."
    )
    max_replicas: Integer | None = Field(None, ge=1, description="The most that it scales to. Default: the platform's.")
    submission_id: SubmissionId | None = Field(None, description="Left out, it is assigned from the repo's name.")
    series: Annotated[SubmissionId, Field(max_length=52)] | None = Field(
        None, exclude_if=operator.not_, description="Without an id, it becomes the next version of this: team_v3."
    )
    applied_from: str | None = Field(
        None, max_length=64, pattern="^[0-9a-f]+$", exclude_if=operator.not_, description="Set by `slipway apply`."
    )
    model_name: Name | None = Field(None, description="A name to show. Left out, it is the id.")
    labels: Labels = Field(
        {},
        exclude_if=operator.not_,
        description='Short texts by name, as JSON: {"commit": "1f0c9e2"}. Lists filter by them.',
    )
    team: TeamName | None = Field(
        None, exclude_if=operator.not_, description="The team that owns it and pays for it. You must be in it."
    )
    developer_uid: Name | None = Field(
        None, description="Whose quota and bill it goes to. Default: its owner's. Admins and portals may name another."
    )

    @model_validator(mode="before")
    @classmethod
    def _read_auto(cls, given: object) -> object:
        if isinstance(given, dict) and given.get("profile") == AUTO:
            return {name: value for name, value in given.items() if name != "profile"} | {"auto_profile": True}
        return given

    def __hash__(self) -> int:
        return hash((self.model_repo, self.submission_id))  # pydantic's own cannot hash chat_template_kwargs.

    @field_serializer("generation_params", mode="wrap")
    def _only_what_is_decided(self, params: GenerationParams, serialize: SerializerFunctionWrapHandler) -> Any:
        """Written out, a default would become a choice, and win over the model's own."""
        return {name: value for name, value in serialize(params).items() if name in params.model_fields_set}

    @property
    def has_chosen_profile(self) -> bool:
        return "profile" in self.model_fields_set and not self.auto_profile

    def as_conf(self, *without: str) -> dict[str, Any]:
        """The default profile is left out, since written out it would become a choice."""
        return self.model_dump(mode="json", exclude={*without, *(() if self.has_chosen_profile else ["profile"])})

    @property
    def uses_native(self) -> bool:
        return any(each and each.native for each in (self.formatter, self.reward_formatter))

    def with_defaults(self, policy: Policy) -> Self:
        """With those of the platform. What depends on the repo stays open until preflight."""
        repo, revision, reward_formatter = self.reward_repo, self.reward_revision, self.reward_formatter
        if repo is None and policy.default_reward_repo:
            repo, revision = policy.default_reward_repo, revision or policy.default_reward_revision
            reward_formatter = reward_formatter or policy.default_reward_formatter
        filled = self.model_copy(
            update={
                "max_latency_s": self.max_latency_s or policy.max_latency_s,
                "reward_repo": repo,
                "reward_revision": (revision or "main") if repo else None,
                "reward_formatter": reward_formatter if repo else None,
            }
        )
        formatter = self.formatter or policy.default_formatter
        return filled.with_formatter(formatter, policy) if formatter else filled

    def with_formatter(self, formatter: Formatter, policy: Policy) -> Self:
        """Five templates bring their own defaults for the generation parameters."""
        if self.truncate_by_message is not None:
            formatter = formatter.model_copy(update={"truncate_by_message": self.truncate_by_message})
        params = self.generation_params
        if not formatter.native:
            defaults = dict(GenerationParams())
            defaults |= {name: min(defaults[name], most) for name, most in policy.ceilings.items()}
            params = GenerationParams(**defaults | params.given)
        reward_formatter = (self.reward_formatter or formatter) if self.reward_repo else None
        formatters = {"formatter": formatter, "truncate_by_message": None, "reward_formatter": reward_formatter}
        return self.model_copy(update=formatters | {"generation_params": params})

    def with_params(self, **changes: Any) -> Self:
        return self.model_copy(update={"generation_params": self.generation_params.model_copy(update=changes)})

    def without_text(self) -> Self:
        params = {name: value for name, value in self.generation_params.given.items() if name != "stopping_words"}
        templates = {"formatter": None, "reward_formatter": None, "chat_template_kwargs": DEFAULT_KWARGS}
        return self.model_copy(update=templates | {"generation_params": GenerationParams(**params)})

    def named(self, submission_id: str) -> Self:
        return self.model_copy(update={"submission_id": submission_id, "model_name": self.model_name or submission_id})

    def templates(self) -> dict[str, str]:
        """Every template, by its field's path."""
        formatters = {"formatter": self.formatter, "reward_formatter": self.reward_formatter}
        return {
            f"{path}.{name}": template
            for path, formatter in formatters.items()
            if formatter
            for name, template in formatter.templates().items()
        }
