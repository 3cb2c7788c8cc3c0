"""Which repos a user may read, and with whose credentials."""

import re
from typing import Annotated

from pydantic import AfterValidator, Field

from slipway.core.errors import RefusalError
from slipway.core.frozen import Frozen
from slipway.core.text import list_first
from slipway.settings import Settings
from slipway.storage.keys import split_uri


def _whole_token(given: str) -> str:
    if not re.fullmatch("[!-~]{8,200}", given.strip()):
        raise ValueError("That is not a whole token. Copy all of it from the Hub's settings, under Access Tokens.")
    return given.strip()


class NewHubToken(Frozen):
    token: Annotated[str, AfterValidator(_whole_token)] = Field(repr=False)


class HubToken(Frozen):
    """What is said of a user's token. It is itself never shown."""

    is_set: bool
    works: bool | None = False
    """None if the Hub does not say, as a mirror may not."""
    account: str | None = None


def is_for_everyone(name: str, settings: Settings) -> bool:
    """An admin has said so. It is read with the platform's credentials."""
    owners = {each.lower() for each in settings.shared_owners}
    is_of_shared_owner = not name.startswith("s3://") and not owners.isdisjoint(("*", name.lower().partition("/")[0]))
    return is_of_shared_owner or name == settings.default_reward_repo


def require_allowed_prefix(name: str, user: str | None, settings: Settings) -> None:
    has_a_place = user and "/" not in user  # Otherwise ada/x could read a part of ada's.
    prefixes = [
        each.replace("{user}", user or "").rstrip("/") + "/"
        for each in settings.sources
        if has_a_place or "{user}" not in each
    ]
    is_ours = split_uri(name)[0] in (settings.model_bucket, settings.reward_bucket)
    if is_ours or not (f"{name}/".startswith(tuple(prefixes)) or is_for_everyone(name, settings)):
        remedy = f"Use one under {list_first(prefixes)}" if prefixes else "Use `slipway push`"
        message = f"{name} is {'in a bucket of Slipway itself' if is_ours else 'not under a prefix that you may read'}."
        raise RefusalError(403, message, f"{remedy}, or ask an admin to add one to SLIPWAY_SOURCES.")
