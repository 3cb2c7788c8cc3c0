"""A repo's name, on the Hub or in S3, from however it was typed or pasted."""

import re
from urllib.parse import unquote

from slipway.core.text import quote

REPO_FIELDS = ("model_repo", "base_repo", "reward_repo")
_PART = r"[A-Za-z0-9](?:[A-Za-z0-9_.-]{0,94}[A-Za-z0-9_])?"
_REPO = re.compile(rf"(?:{_PART}/)?{_PART}")
_URL = re.compile(
    r"(?:hf://|(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/)(?P<repo>[^/?#]+(?:/[^/?#]+)?)"
    r"(?:/(?:tree|commit|blob|resolve)/(?P<revision>refs/pr/\d+|[^/?#]+)[^?#]*)?/?(?:[?#].*)?",
    re.IGNORECASE,
)
_S3 = re.compile(r"s3://[a-z0-9][a-z0-9.-]{1,61}[a-z0-9](/[\w=+@!()-][\w.=+@!()-]*)+")
_PUSH = re.compile(r"s3://[^/]+/[^/]+/pushes/(?P<name>[a-z0-9-]+)/push-[0-9a-f]{24}")


def pushed_name(repo: str) -> str | None:
    """If that is a push's address, the name of its folder."""
    return found["name"] if (found := _PUSH.fullmatch(repo)) else None


def is_in_s3(name: str) -> bool:
    return name.startswith("s3://")


def read_repo_name(typed: str) -> tuple[str, str | None]:
    """The repo's name, and the revision if it came as a URL that names one."""
    name, revision = re.sub(r"\s*/\s*", "/", typed[:500].strip().strip("\u200b\ufeff")), None
    if is_in_s3(name.lower()):
        if len(typed) > 500 or not _S3.fullmatch(name := "s3" + name[2:].rstrip("/")):
            advice = "Give s3://bucket/prefix, with only letters, digits and . _ - = + @ ! ( ) between the slashes."
            raise ValueError(f"{quote(typed)} is not a prefix that can be read. {advice}")
        return name, None
    if url := _URL.fullmatch(name):
        name, revision = url["repo"], url["revision"] and unquote(url["revision"])
    name = name.removesuffix("/").removesuffix(".git")
    if not _REPO.fullmatch(name) or ".." in name or "--" in name:
        raise ValueError(
            f"{quote(typed)} is not a Hugging Face repo. Give owner/name, the repo's URL, or s3://bucket/prefix. "
            "For a folder, check that it exists, and give it to `slipway submit` or `slipway push`."
        )
    return name, revision
