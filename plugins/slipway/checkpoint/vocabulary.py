"""Loads a repo's tokenizer far enough to know its tokens."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import sentencepiece
import tokenizers

from slipway.core.errors import Code, SlipwayError
from slipway.hub.repo import Repo

TEKKEN = "tekken.json"
# Files from before 2025 do not list their special tokens. These are the ones that templates use.
_OLD_TEKKEN_TOKENS: list[dict[str, Any]] = [{"token_str": "<s>", "rank": 1}, {"token_str": "</s>", "rank": 2}]
TOKENIZER_FILES = (
    "added_tokens.json",
    "chat_template.jinja",
    "merges.txt",
    "sentencepiece.bpe.model",
    "special_tokens_map.json",
    "spiece.model",
    "spm.model",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
)


@dataclass(frozen=True)
class Vocabulary:
    base: dict[str, int]
    added: dict[str, int]
    count: Callable[[str], int] | None = None

    def has(self, token: str) -> bool:
        return token in self.base or token in self.added


def read_vocabulary(repo: Repo) -> Vocabulary:
    config = repo.read_json("tokenizer_config.json") if "tokenizer_config.json" in repo.files else {}
    if config.get("auto_map"):
        message = f"The tokenizer of {repo.name} needs the repo's own code, which is never run."
        remedy = "Save a tokenizer.json, and remove auto_map from tokenizer_config.json."
        raise SlipwayError(Code.UNSUPPORTED_ARCHITECTURE, message, remedy)
    # transformers reads these too, and crashes on one that is damaged.
    small = {
        name: repo.read_json(name) for name in ("added_tokens.json", "special_tokens_map.json") if name in repo.files
    }
    if not (name := _main_file(repo)):
        message = f"{repo.name} has no tokenizer: no tokenizer.json, tokenizer.model, {TEKKEN} or vocab.json."
        raise SlipwayError(Code.INCOMPLETE_REPO, message, "Upload what `tokenizer.save_pretrained` writes.")
    try:
        base, added, count = _load(repo, name)
        added |= {token: int(index) for token, index in small.get("added_tokens.json", {}).items()}
        added |= {token["content"]: int(index) for index, token in config.get("added_tokens_decoder", {}).items()}
    except SlipwayError:
        raise
    except Exception as error:  # `tokenizers` raises nothing narrower.
        raise repo.damaged(name, "is not a tokenizer that loads") from error
    return Vocabulary(base, added, count)


def has_tokenizer(repo: Repo) -> bool:
    return _main_file(repo) is not None


def tokenizer_files(repo: Repo) -> list[str]:
    """Those that a build keeps."""
    if _main_file(repo) == TEKKEN:
        return [TEKKEN, *(name for name in TOKENIZER_FILES if name in repo.files and name.startswith(("chat", "tok")))]
    return [name for name in TOKENIZER_FILES if name in repo.files]


def _main_file(repo: Repo) -> str | None:
    for name in ("tokenizer.json", *(name for name in TOKENIZER_FILES if name.endswith(".model")), "vocab.txt", TEKKEN):
        if name in repo.files:
            return name
    return "vocab.json" if "vocab.json" in repo.files and "merges.txt" in repo.files else None


def _load(repo: Repo, name: str) -> tuple[dict[str, int], dict[str, int], Callable[[str], int] | None]:
    if name == "tokenizer.json":
        tokenizer = tokenizers.Tokenizer.from_buffer(repo.read_small(name))
        tokenizer.no_padding()
        tokenizer.no_truncation()
        added = {token.content: index for index, token in tokenizer.get_added_tokens_decoder().items()}
        return tokenizer.get_vocab(with_added_tokens=False), added, lambda text: len(tokenizer.encode(text))
    if name.endswith(".model"):
        pieces = sentencepiece.SentencePieceProcessor(model_proto=repo.read_small(name))
        return {pieces.id_to_piece(index): index for index in range(pieces.get_piece_size())}, {}, None
    if name == TEKKEN:
        return *_tekken(repo.read_json(name)), None
    if name == "vocab.txt":
        return {token: index for index, token in enumerate(repo.read_small(name).decode().split())}, {}, None
    return {token: int(index) for token, index in repo.read_json(name).items()}, {}, None


def _tekken(file: dict[str, Any]) -> tuple[dict[str, int], dict[str, int]]:
    """Mistral's format. Special tokens take the first ids, and it lists more tokens than the model uses."""
    size, first = file["config"]["default_vocab_size"], file["config"]["default_num_special_tokens"]
    base = {
        token["token_str"] or token["token_bytes"]: first + token["rank"] for token in file["vocab"][: size - first]
    }
    return base, {token["token_str"]: token["rank"] for token in file.get("special_tokens") or _OLD_TEKKEN_TOKENS}
