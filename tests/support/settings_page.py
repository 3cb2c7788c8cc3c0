"""Generates docs/settings.md."""

import json

from slipway.settings import ClientSettings, Settings

_INTRODUCTION = """# Settings

Every setting is an environment variable. Give all of Airflow's components the same ones: pods get theirs from the
manifests. The sandbox reads them when it starts, over [defaults that suit a CPU](sandbox.md).

`make docs` generates this page from `settings.py`.
"""


def _row(name, field):
    default = field.default
    shown = "" if default in (None, (), {}) else f"`{default if isinstance(default, str) else json.dumps(default)}`"
    return f"| `SLIPWAY_{name.upper()}` | {shown} | {field.description} |\n"


def settings_page():
    return _INTRODUCTION + "".join(
        f"\n## {group.__doc__}\n\n| Variable | Default | Meaning |\n| --- | --- | --- |\n"
        + "".join(_row(name, field) for name, field in group.model_fields.items())
        for group in (*Settings.__bases__, ClientSettings)
    )


if __name__ == "__main__":
    print(settings_page(), end="")
