"""Paths on Airflow's host, which may itself be served under a prefix."""

from urllib.parse import quote, urlsplit

from airflow.configuration import conf

PREFIX = "/slipway"


def address(start: str, *segments: str) -> str:
    root = urlsplit(conf.get("api", "base_url", fallback="") or "").path.rstrip("/")
    return "/".join([root + start, *(quote(segment, safe="") for segment in segments)])
