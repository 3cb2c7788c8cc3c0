"""Generates docs/settings.md."""

import json

from slipway.installation.site import SITE_KEYS, Site
from slipway.settings import ClientSettings, Settings

_INTRODUCTION = """# Settings

Every setting is an environment variable. In the [site file](installing.md), `SLIPWAY_IDLE_S` is `idle_s`, and lists
and maps are YAML. All of Airflow's components need the same ones, and pods get theirs from the manifests. The sandbox
reads them when it starts, over [defaults that suit a CPU](sandbox.md).

`make docs` generates this page from `settings.py` and `installation/site.py`.

## The site file

It has `admins`, any other setting that is not a secret, and these, which are no variables. It changes three defaults:
the images are in your `registry`, inspectors run as `slipway-inspector`, and `gpu_memory_gib` is 79.

| Name | Default | Meaning |
| --- | --- | --- |
"""


def _row(name, field):
    default = None if field.is_required() else field.default
    shown = "" if default in (None, (), {}) else f"`{default if isinstance(default, str) else json.dumps(default)}`"
    return f"| `{name}` | {shown} | {field.description} |\n"


def settings_page():
    site = "".join(_row(name, Site.model_fields[name]) for name in SITE_KEYS)
    return (
        _INTRODUCTION
        + site
        + "".join(
            f"\n## {group.__doc__}\n\n| Variable | Default | Meaning |\n| --- | --- | --- |\n"
            + "".join(_row(f"SLIPWAY_{name.upper()}", field) for name, field in group.model_fields.items())
            for group in (*Settings.__bases__, ClientSettings)
        )
    )


if __name__ == "__main__":
    print(settings_page(), end="")
