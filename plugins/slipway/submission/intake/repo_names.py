"""A Hub repo's name, from however it was typed or pasted."""

import re
from urllib.parse import unquote

from slipway.core.text import quote

_PART = r"[A-Za-z0-9](?:[A-Za-z0-9_.-]{0,94}[A-Za-z0-9_])?"
_REPO = re.compile(rf"(?:{_PART}/)?{_PART}")
_URL = re.compile(
    r"(?:hf://|(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/)(?P<repo>[^/?#]+(?:/[^/?#]+)?)"
    r"(?:/(?:tree|commit|blob|resolve)/(?P<revision>refs/pr/\d+|[^/?#]+)[^?#]*)?/?(?:[?#].*)?",
    re.IGNORECASE,
)


def read_repo_name(typed: str) -> tuple[str, str | None]:
    """The repo's name, and the revision if it came as a URL that names one."""
    name, revision = re.sub(r"\s*/\s*", "/", typed[:500].strip().strip("\u200b\ufeff")), None
    if url := _URL.fullmatch(name):
        name, revision = url["repo"], url["revision"] and unquote(url["revision"])
    name = name.removesuffix("/").removesuffix(".git")
    if not _REPO.fullmatch(name) or ".." in name or "--" in name:
        raise ValueError(
            f"{quote(typed)} is not a Hugging Face repo. Give owner/name, or the repo's URL. "
            "An existing folder works only with `slipway preflight` and `slipway try`."
        )
    return name, revision
