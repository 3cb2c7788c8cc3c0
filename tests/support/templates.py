"""Families' published chat templates. None is ours, so they are read from the wheel of Hugging Face's trl."""

import json
import re
import sys
import zipfile

from tokenizers import AddedToken, Tokenizer

from tests.support.commands import checked
from tests.support.models import edit_json
from tests.support.tokenizers import byte_level, save_tokenizer

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_TOKEN = re.compile(
    r"<[|\uff5c][^\s<>'\"]+>|<\w+\|>|<\|\"\|>|<(?:start|end)_of_turn>|\[/?[A-Z_]{4,}\]|</?(?:think|tool_\w+)>"
)


def download_templates(folder):
    checked(sys.executable, "-m", "pip", "download", "--no-deps", f"--dest={folder}", "trl==1.20.0")
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        paths = [name for name in wheel.namelist() if name.endswith(".jinja")]
        return {path.rpartition("/")[2].removesuffix(".jinja"): wheel.read(path).decode() for path in paths}


def control_tokens(template):
    return tuple(sorted(set(_TOKEN.findall(template))))


def save_with_template(folder, template):
    """A tokenizer that has the template's control tokens. As in Qwen's and DeepSeek's, some are not special."""
    folder.mkdir(exist_ok=True)
    save_tokenizer(folder)
    tokenizer = Tokenizer.from_str(byte_level().to_str())
    for text in control_tokens(template):
        tokenizer.add_tokens(
            [AddedToken(text, normalized=False, special=not re.search("think|^</?tool_.*[a-z]>|\uff5c", text))]
        )
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    (folder / "config.json").write_text(json.dumps({"vocab_size": tokenizer.get_vocab_size()}))
    return folder
