"""Reads a repo's chat template as text. Only pods run one."""

from slipway.checkpoint.reader import Checkpoint
from slipway.core.errors import Code, SlipwayError


def read_chat_template(checkpoint: Checkpoint) -> str:
    """The one that transformers takes for a chat. Empty if there is none."""
    repo = checkpoint.small_files
    if "chat_template.jinja" in repo.files:
        return repo.read_small("chat_template.jinja").decode(errors="replace")
    is_multimodal = checkpoint.architecture and checkpoint.architecture.text_type
    for name in ("tokenizer_config.json", *(["chat_template.json"] if is_multimodal else [])):
        if name in repo.files and (found := repo.read_json(name).get("chat_template")):
            if isinstance(found, list):  # Several, each with a name.
                found = {str(each.get("name")): each.get("template") for each in found if isinstance(each, dict)}
            return str((found.get("default") or "") if isinstance(found, dict) else found)
    return ""


def no_chat_template(repo: str) -> SlipwayError:
    remedy = "Choose a preset or give templates, or upload the model's chat_template.jinja."
    message = f"{repo} has no chat template, which the formatter native needs."
    return SlipwayError(Code.INCOMPLETE_REPO, message, remedy, field="formatter")
