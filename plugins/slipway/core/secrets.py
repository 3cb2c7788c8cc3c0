"""Recognizes credentials in text."""

import re

KEY_PREFIX = "slipway_key_"
CREDENTIAL = re.compile(r"(hf|api_org|slipway_key)_[A-Za-z0-9]{30,}|https?://[^\s/:@]{1,100}:[^\s/@]{1,200}@")
"""What a submitter might paste: a Hub token, one of our keys, or a URL with a password."""
_IN_LOGS = re.compile(
    rf"{CREDENTIAL.pattern}"
    r"|(?<=://)[^\s/:@]{0,100}:[^\s/@]{1,200}(?=@)"  # Any other URL's login.
    r"|\b(AKIA|ASIA)[A-Z0-9]{16}\b|\bwhsec_[\w+/=]+|\beyJ[\w-]{8,}\.[\w-]+\.[\w-]+"
    r"|(?i:(?<=bearer )[\w.~+/=-]{16,})"
)
# A signed URL's parameters, and variables such as AWS_SECRET_ACCESS_KEY.
_NAMES = "signature|credential|policy|secret|secret_access_key|password|[_-]token"
_NAMED = re.compile(rf"""((?:{_NAMES})['"]?(?:=|['"]: )['"]?)[^\s&'",]+""", re.IGNORECASE)


def has_credential(text: str) -> bool:
    return bool(_IN_LOGS.search(text))


def redact(text: str) -> str:
    return _NAMED.sub(r"\1***", _IN_LOGS.sub("***", text))
