"""The two formats kept in S3: a build's manifest, and the spec that a predictor serves."""

import operator
from typing import ClassVar, Self

from pydantic import Field

from slipway.chat.formatter import Formatter
from slipway.chat.template_kwargs import DEFAULT_KWARGS, TemplateKwargs
from slipway.core.errors import Code, SlipwayError
from slipway.core.frozen import Frozen
from slipway.submission.generation import GenerationParams
from slipway.submission.model import Profile, Submission

BUILD_FORMAT = 1
ADAPTER_FORMAT = 1
SPEC_FORMAT = 4
ADAPTER_WEIGHTS, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"
MANIFEST_NAME = "manifest.json"
SPEC_NAME = "spec.json"


class _Stamp(Frozen):
    format_version: int


class _Versioned(_Stamp):
    newest: ClassVar[int]

    @classmethod
    def read(cls, data: bytes) -> Self:
        if (found := _Stamp.model_validate_json(data).format_version) > cls.newest:
            raise SlipwayError(
                Code.INTERNAL_ERROR,
                f"This {cls.__name__.lower()} has format {found}, and this Slipway reads up to {cls.newest}.",
                "Upgrade Slipway's images and its Airflow package to the same version.",
                permanent=True,
            )
        return cls.model_validate_json(data)


class StoredFile(Frozen):
    name: str = Field(pattern=r"^\w[\w.-]*$")
    size: int
    sha256: str


class Measurements(Frozen):
    kl: float
    """From the original, in nats a token, on text that calibration has not seen."""
    probe: str
    """The hash of the text that `logprobs` are of."""
    logprobs: tuple[float, ...]


class Manifest(_Versioned):
    """Lists a build's files. It is written last, so a build without one is unfinished."""

    newest = BUILD_FORMAT

    format_version: int = BUILD_FORMAT
    repo: str
    commit: str
    profile: Profile
    source_bytes: int
    files: tuple[StoredFile, ...]
    layer_errors: dict[str, float] = Field(description="Each layer's |quantized - original| / |original|.")
    base_repo: str | None = Field(None, exclude_if=operator.not_)
    base_commit: str | None = Field(None, exclude_if=operator.not_)
    repairs: tuple[str, ...] = Field((), exclude_if=operator.not_)
    calibration: str | None = Field(None, exclude_if=operator.not_)
    narrow_group: int | None = Field(None, exclude_if=operator.not_)
    measurements: Measurements | None = Field(None, exclude_if=operator.not_)
    adapter_format: int = Field(0, le=ADAPTER_FORMAT, exclude_if=operator.not_)
    """Not 0 for an adapter that is stored by itself. Its measurements are over the unquantized base."""

    @property
    def object_names(self) -> set[str]:
        return {MANIFEST_NAME, *(file.name for file in self.files)}

    @property
    def stored_bytes(self) -> int:
        return sum(file.size for file in self.files)


class Spec(_Versioned):
    """What a predictor serves. The submitter's text goes here, so that none of it enters a Kubernetes manifest."""

    newest = SPEC_FORMAT

    format_version: int = SPEC_FORMAT
    service: str
    submission_id: str | None = Field(None, exclude_if=operator.not_)
    aliases: tuple[str, ...] = ()
    model_uri: str
    adapter_uri: str | None = Field(None, exclude_if=operator.not_)
    reward_uri: str | None = None
    formatter: Formatter
    reward_formatter: Formatter | None = None
    generation_params: GenerationParams
    chat_template_kwargs: TemplateKwargs = Field(DEFAULT_KWARGS, exclude_if=lambda given: given == DEFAULT_KWARGS)
    images: bool = Field(False, exclude_if=operator.not_)

    def __hash__(self) -> int:
        return hash((self.service, self.model_uri))  # pydantic's own cannot hash chat_template_kwargs.

    @property
    def name(self) -> str:
        """What its answers call the model."""
        return self.submission_id or self.service

    @classmethod
    def of(
        cls,
        submission: Submission,
        service: str,
        uris: dict[str, str],
        aliases: tuple[str, ...] = (),
        submission_id: str | None = None,
        *,
        images: bool = False,
    ) -> Self:
        assert submission.formatter, "preflight has chosen one"
        return cls(
            chat_template_kwargs=submission.chat_template_kwargs,
            images=images,
            service=service,
            submission_id=submission_id,
            aliases=aliases,
            model_uri=uris["model"],
            adapter_uri=uris.get("adapter"),
            reward_uri=uris.get("reward"),
            formatter=submission.formatter,
            reward_formatter=submission.reward_formatter,
            generation_params=submission.generation_params,
        )
