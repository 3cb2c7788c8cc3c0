"""The small files of an adapter's model: those that were saved beside the adapter, and otherwise its base's."""

from slipway.checkpoint.repairs import GENERATION_CONFIG
from slipway.checkpoint.vocabulary import TEKKEN, TOKENIZER_FILES, has_tokenizer
from slipway.core.errors import SlipwayError
from slipway.hub.repo import Repo

# vLLM loads a multimodal model's processor, even to serve only text.
PROCESSOR_FILES = (
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)
_TOKENIZER = (*TOKENIZER_FILES, TEKKEN)
_TEMPLATES = ("chat_template.jinja", "chat_template.json")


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
