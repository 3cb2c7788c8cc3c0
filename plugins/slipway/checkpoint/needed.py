"""Checks a folder by itself, and says which of its files a build reads."""

from slipway.checkpoint.adapter.lora import ADAPTER_CONFIG, PROCESSOR_FILES, is_adapter, read_adapter
from slipway.checkpoint.reader import read_checkpoint
from slipway.checkpoint.repairs import GENERATION_CONFIG
from slipway.checkpoint.vocabulary import TEKKEN, TOKENIZER_FILES, has_tokenizer, read_vocabulary
from slipway.checkpoint.weights.files import WHOLE_MODELS, find_weights, has_weights
from slipway.hub.repo import FolderRepo, is_folder

_SMALL_FILES = ("config.json", GENERATION_CONFIG, TEKKEN, *TOKENIZER_FILES, *PROCESSOR_FILES)


def needed_files(repo: FolderRepo) -> list[str]:
    """Whether an adapter fits its base is left to preflight, which has the user's rights on the platform."""
    names = set(_SMALL_FILES)
    if is_adapter(repo):
        names |= {ADAPTER_CONFIG, read_adapter(repo).file.name}
    if has_weights(repo) or not is_adapter(repo):
        read_checkpoint(repo)
        names |= {*find_weights(repo), *(f"{each}.index.json" for each in WHOLE_MODELS)}
    if has_tokenizer(repo) or not is_adapter(repo):
        read_vocabulary(repo)
    return sorted(names & repo.files.keys())


def local_base(repo: FolderRepo) -> str | None:
    """The folder that an adapter was trained on, unless that was a repo."""
    if not is_adapter(repo):
        return None
    named = repo.name if has_weights(repo) else repo.read_json(ADAPTER_CONFIG).get("base_model_name_or_path")
    return named if isinstance(named, str) and named and is_folder(named) else None
