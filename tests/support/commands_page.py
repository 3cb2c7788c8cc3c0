"""Generates docs/commands.md."""

import inspect
from itertools import groupby

from typer.main import get_command

from slipway.cli.main import app

_INTRODUCTION = """# The `slipway` command

Commands that talk to Airflow find a running sandbox by themselves. For any other Airflow, set `SLIPWAY_AIRFLOW_URL`,
with `SLIPWAY_AIRFLOW_USERNAME` and `SLIPWAY_AIRFLOW_PASSWORD` or with `SLIPWAY_AIRFLOW_TOKEN`.

Every command takes `--json`. It then prints one JSON value on stdout, and everything else on stderr. If there is no
report to print, an error is `{"ok": false, "failure": …}`.

| Exit code | Means |
| --- | --- |
| 0 | Done. |
| 1 | The submitter's fault, a wrong login or a missing right. |
| 2 | Wrong usage. |
| 3 | The platform's fault. |

`make docs` generates this page from the commands' own help.
"""


def _is_argument(parameter):
    return parameter.param_type_name == "argument"


def _name(parameter):
    if _is_argument(parameter):
        name = (parameter.metavar or parameter.name).strip("[]").upper()
        return name if parameter.required else f"[{name}]"
    return " ".join(
        [
            ", ".join(parameter.opts + parameter.secondary_opts),
            *([] if parameter.is_flag else [parameter.metavar or "VALUE"]),
        ]
    )


def _row(parameter):
    choices = getattr(parameter.type_descriptor.annotation, "__members__", {}).values()
    listed = f"One of {', '.join(f'`{each}`' for each in choices)}." if 0 < len(choices) < 8 else None
    default = f"Default: `{parameter.default}`." if parameter.default else None
    return f"| `{_name(parameter)}` | {' '.join(filter(None, [parameter.help, listed, default]))} |\n"


def _section(command, *parents):
    if inner := getattr(command, "commands", None):
        return "".join(_section(each, command.name) for each in inner.values())
    parameters = [each for each in command.params if each.name != "as_json"]
    usage = " ".join(["slipway", *parents, command.name, *map(_name, filter(_is_argument, parameters))])
    table = "\n| Takes | Meaning |\n| --- | --- |\n" + "".join(map(_row, parameters)) if parameters else ""
    return f"\n### `{usage}`\n\n{inspect.cleandoc(command.help)}\n{table}"


def commands_page():
    commands = get_command(app).commands.values()
    order = list(dict.fromkeys(command.rich_help_panel for command in commands))  # Groups of commands come last.
    panels = groupby(
        sorted(commands, key=lambda each: order.index(each.rich_help_panel)), lambda each: each.rich_help_panel
    )
    return _INTRODUCTION + "".join(f"\n## {panel}\n" + "".join(map(_section, each)) for panel, each in panels)


if __name__ == "__main__":
    print(commands_page(), end="")
