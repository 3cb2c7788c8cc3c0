"""Whether a repo has a chat template. Only pods run one."""

from slipway.checkpoint.description import Checkpoint
from slipway.core.errors import Code, SlipwayError


def has_chat_template(checkpoint: Checkpoint) -> bool:
    repo = checkpoint.tokenizer_repo
    is_multimodal = checkpoint.architecture and checkpoint.architecture.text_type
    if "chat_template.jinja" in repo.files or (is_multimodal and "chat_template.json" in checkpoint.repo.files):
        return True
    return "tokenizer_config.json" in repo.files and bool(repo.read_json("tokenizer_config.json").get("chat_template"))


def no_chat_template(repo: str) -> SlipwayError:
    remedy = "Choose a preset or give templates, or upload the model's chat_template.jinja."
    message = f"{repo} has no chat template, which the formatter native needs."
    return SlipwayError(Code.INCOMPLETE_REPO, message, remedy, field="formatter")
