"""Reads a LoRA adapter: its config, its tensors, and the small files that were saved beside it."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any

from pydantic import Field, StringConstraints, TypeAdapter, ValidationError
from pydantic_core import SchemaError

from slipway.checkpoint.repairs import GENERATION_CONFIG
from slipway.checkpoint.vocabulary import TEKKEN, TOKENIZER_FILES, has_tokenizer
from slipway.checkpoint.weights.files import WeightFile, has_weights, read_weights
from slipway.core.errors import Code, SlipwayError
from slipway.core.frozen import Frozen
from slipway.core.text import quote
from slipway.hub.repo import FolderRepo, Repo, is_folder, name_field
from slipway.submission.intake.repo_names import read_repo_name

# For images. vLLM loads them even to serve only text.
PROCESSOR_FILES = (
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)
_TOKENIZER = (*TOKENIZER_FILES, TEKKEN)
_TEMPLATES = ("chat_template.jinja", "chat_template.json")
OpenRepo = Callable[[str, str], Repo]
MERGE_IT = "Merge it with peft's `merge_and_unload`, and submit the result."
ADAPTER_CONFIG = "adapter_config.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
# Options that make an adapter more than a sum of products.
_OTHER_KINDS = {
    "alora_invocation_tokens": "an activated LoRA",
    "arrow_config": "an Arrow adapter",
    "kasa_config": "a KaSA adapter",
    "layer_replication": "a LoRA that replicates layers",
    "lora_bias": "a LoRA with biases of its own",
    "megatron_config": "a LoRA for Megatron",
    "target_parameters": "a LoRA on fused experts or other bare parameters",
    "use_bdlora": "a block-diagonal LoRA",
    "use_qalora": "a QA-LoRA",
}
# With any other, peft changes the base's weights before it applies the adapter.
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")


class AdapterFiles(Repo):
    def __init__(self, adapter: Repo, base: Repo) -> None:
        self.name, self.commit = adapter.name, adapter.commit
        names = (*_TOKENIZER, GENERATION_CONFIG, *PROCESSOR_FILES)
        own = [name for name in names if name in adapter.files]
        # Two tokenizers' files do not mix, and a template in a file would win over one in the adapter's config.
        replaced = {
            *own,
            *(_TOKENIZER if has_tokenizer(adapter) else ()),
            *(_TEMPLATES if _has_template(adapter) else ()),
        }
        self._repos = {name: base for name in names if name in base.files and name not in replaced}
        self._repos |= dict.fromkeys(own, adapter)
        self.files = {name: repo.files[name] for name, repo in self._repos.items()}
        self.loose = [name for name in own if not (name in _TOKENIZER and has_tokenizer(adapter))]
        """The adapter's own files, other than those of a whole tokenizer."""

    def read_into(self, name: str, start: int, buffer: memoryview) -> None:
        self._repos[name].read_into(name, start, buffer)

    def damaged(self, name: str, problem: str) -> SlipwayError:
        return self._repos[name].damaged(name, problem)


def _has_template(repo: Repo) -> bool:
    in_config = "tokenizer_config.json" in repo.files and repo.read_json("tokenizer_config.json").get("chat_template")
    return bool(in_config) or any(name in repo.files for name in _TEMPLATES)


class AdapterConfig(Frozen):
    lora_alpha: float = 8
    use_rslora: bool | None = False
    use_dora: bool | None = False
    alpha_pattern: dict[Annotated[str, Field(max_length=500)], float] | None = Field(None, max_length=2000)
    modules_to_save: list[str] | None = None
    trainable_token_indices: list[int] | dict[str, list[int]] | None = None
    ensure_weight_tying: bool | None = False

    def scale(self, module: str, rank: int) -> float:
        """The rank comes from the tensors' shapes, so `rank_pattern` is not needed."""
        alphas = (alpha for pattern, alpha in (self.alpha_pattern or {}).items() if _matches(pattern, module))
        return next(alphas, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)


@dataclass(frozen=True)
class Adapter:
    repo: Repo
    config: AdapterConfig
    file: WeightFile
    skips_towers: bool = False
    """What it changes in a tower for images or sound is left out."""


def is_adapter(repo: Repo) -> bool:
    """Even beside a whole model's weights, since transformers applies it there too."""
    return ADAPTER_CONFIG in repo.files and (not has_weights(repo) or any(name in repo.files for name in _WEIGHTS))


def read_adapter(repo: Repo) -> Adapter:
    try:
        config = AdapterConfig.model_validate(_read_config(repo))
    except ValidationError as error:
        raise repo.damaged(ADAPTER_CONFIG, "has a wrong {loc[0]}: {msg}".format(**error.errors()[0])) from None
    if not (name := next((name for name in _WEIGHTS if name in repo.files), None)):
        message = f"{repo.name} has {ADAPTER_CONFIG}, but no {_WEIGHTS[0]}."
        raise SlipwayError(Code.INCOMPLETE_REPO, message, "Upload all that peft's `save_pretrained` writes.")
    return Adapter(repo, config, read_weights(repo, [name])[0])


@contextmanager
def open_base(repo: Repo, open_repo: OpenRepo, name: str | None, revision: str | None) -> Iterator[Repo | None]:
    """None unless `repo` is an adapter. `name` and `revision` override those that the adapter gives."""
    if not is_adapter(repo):
        yield None
        return
    config = _read_config(repo)
    if name is None and isinstance(repo, FolderRepo) and has_weights(repo):
        name = repo.name  # As transformers does for a folder. For a repo on the Hub it loads the base that is named.
    if name is None:
        name, own_revision = _own_base(repo, config.get("base_model_name_or_path")), config.get("revision")
        revision = revision or (own_revision if isinstance(own_revision, str) else None)
    try:
        base = open_repo(name, revision or (repo.commit if name == repo.name else "main"))
    except SlipwayError as error:
        if name_field(error, "base").code is not Code.REPO_NOT_FOUND:
            raise
        message = f"{repo.name} is a LoRA adapter for {name}. {error.message}"
        raise SlipwayError(error.code, message, f"{_name_a_base(repo)} {error.remedy}", field=error.field) from None
    with closing(base):
        yield base


def _own_base(repo: Repo, named: object) -> str:
    # An adapter on the Hub is a stranger's, and may not point into this machine.
    if isinstance(named, str) and named and isinstance(repo, FolderRepo) and is_folder(named):
        return named
    try:
        return read_repo_name(named if isinstance(named, str) else "")[0]
    except ValueError:
        message = f"{repo.name} is a LoRA adapter for {quote(named)}, which is not a repo on the Hub."
        raise SlipwayError(Code.INCOMPLETE_REPO, message, _name_a_base(repo), field="base_repo") from None


def _name_a_base(repo: Repo) -> str:
    if not has_weights(repo):
        return "Name its base in base_repo."
    return (
        "Name its base in base_repo. That is this repo itself if the weights beside the adapter are its base. "
        f"If they have it merged in already, name the original, or delete {ADAPTER_CONFIG}."
    )


def _read_config(repo: Repo) -> dict[str, Any]:
    config = repo.read_json(ADAPTER_CONFIG)
    kinds = [kind for option, kind in _OTHER_KINDS.items() if config.get(option)]
    if (start := config.get("init_lora_weights")) not in _PLAIN_STARTS:
        kinds.append(f"a LoRA that was started with {quote(start)}, which changes its base")
    if str(peft_type := config.get("peft_type", "LORA")).upper() != "LORA":
        kinds.insert(0, f"an adapter of the kind {quote(peft_type)}")
    if kinds:
        message = f"{repo.name} holds {kinds[0]}. Only LoRA, rsLoRA and DoRA are merged here."
        raise SlipwayError(Code.UNSUPPORTED_WEIGHTS, message, MERGE_IT)
    return config


def _matches(pattern: str, module: str) -> bool:
    if re.fullmatch(r"[\w.]+", pattern):  # Adapters may list every module by its name.
        return f".{module}".endswith(f".{pattern}")
    try:
        _compiled(pattern).validate_python(module)
    except ValidationError:
        return False
    return True


@cache
def _compiled(pattern: str) -> TypeAdapter[str]:
    """A submitter wrote it. pydantic's regular expressions take linear time, and Python's can take for ever."""
    try:
        return TypeAdapter(Annotated[str, StringConstraints(pattern=rf"^(.*\.)?({pattern})$")])
    except SchemaError:
        message = f"alpha_pattern in {ADAPTER_CONFIG} has {quote(pattern)}, which is not a plain regular expression."
        raise SlipwayError(Code.UNSUPPORTED_WEIGHTS, message, MERGE_IT) from None
