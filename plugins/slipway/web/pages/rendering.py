"""Renders pages. Everything is escaped by default."""

import re
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import jinja2
from fastapi.responses import HTMLResponse
from markupsafe import Markup, escape

from slipway.accounts.rights import team_of, team_owner
from slipway.core.dags import DEPLOY_DAG
from slipway.core.text import format_duration, format_size, printable
from slipway.serving.endpoints import shares
from slipway.submission.fields import as_typed
from slipway.web.addresses import PREFIX, address
from slipway.web.pages import charts

# For the page that says why a request failed. Without a login, the browser could not fetch it.
STYLE_SHEET = Markup((Path(__file__).parent / "static/pages.css").read_text("utf-8"))
_WHITESPACE = {" ": "space", "\t": "tab", "\n": "newline"}


def _age(moment: datetime) -> str:
    seconds = (datetime.now(UTC) - moment).total_seconds()
    units = (("d", 86_400), ("h", 3600), ("min", 60))
    return next((f"{seconds // length:.0f} {unit}" for unit, length in units if seconds >= length), f"{seconds:.0f} s")


def _when(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"


def _as_options(names: Iterable[str]) -> list[tuple[str, str]]:
    return [(name, name) for name in names]


def _visible(text: str) -> Markup:
    """Marks whitespace for the style sheet to draw. The characters stay, so that a copy is exact."""
    escaped = str(escape(printable(text)))
    return Markup(re.sub("[ \t\n]", lambda found: f'<span class="{_WHITESPACE[found[0]]}">{found[0]}</span>', escaped))


def _prose(text: str) -> Markup:
    """Remedies are written for a terminal, with commands in backticks."""
    return Markup(re.sub("`([^`\n]+)`", r"<code>\1</code>", str(escape(printable(text)))))


_templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    # Plain strings are other people's text. Markup is ours.
    finalize=lambda value: printable(value) if type(value) is str else value,
)
_templates.filters |= {"age": _age, "when": _when, "visible": _visible, "prose": _prose, "typed": as_typed}
_templates.filters |= {"size": format_size, "duration": format_duration, "as_options": _as_options, "shares": shares}
_templates.globals |= {"address": address, "PREFIX": PREFIX, "DEPLOY_DAG": DEPLOY_DAG, "charts": charts}
_templates.globals |= {"STYLE_SHEET": STYLE_SHEET, "team_of": team_of, "team_owner": team_owner}


def page(template: str, status_code: int = 200, **values: Any) -> HTMLResponse:
    return HTMLResponse(_templates.get_template(f"{template}.html").render(values), status_code)
