"""The commands, and their groups in the help."""

import logging
import signal
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from slipway import __version__
from slipway.cli.commands import (
    accounts,
    apply,
    arenas,
    chat,
    compare,
    evals,
    installation,
    local,
    pushes,
    requests,
    sandbox,
    serving,
    submissions,
    teardown,
)
from slipway.cli.conventions import guarded
from slipway.submission.status import Action

_PANELS: dict[str, dict[str, Any]] = {
    "Check a submission on this machine": {
        "validate": local.validate,
        "preflight": local.preflight,
        "try": local.try_,
        "architectures": local.architectures,
    },
    "Submit and look": {
        "submit": submissions.submit,
        "push": pushes.push,
        "pushes": pushes.pushes,
        "status": submissions.status,
        "list": submissions.list_command("list", "List submissions, newest first."),
        "runs": submissions.list_command(
            "runs", "List deploy runs, newest first, with those refused before they had an id."
        ),
        "logs": submissions.logs,
        "chat": chat.chat,
        "hub-token": (
            "Set, check and remove your own Hugging Face token.",
            {"set": accounts.set_hub_token, "check": accounts.check_hub_token, "remove": accounts.remove_hub_token},
        ),
    },
    "Change a submission": {
        "resubmit": submissions.resubmit,
        **{action: submissions.action_command(action) for action in (Action.RETRY, Action.REDEPLOY)},
        "cancel": submissions.cancel,
        **{action: teardown.ending_command(action) for action in (Action.DEACTIVATE, Action.TEARDOWN)},
    },
    "Run a fleet": {
        "apply": apply.apply,
        "promote": serving.promote,
        "split": serving.split,
        "rollback": serving.rollback,
        "endpoints": serving.endpoints,
        "access": serving.access,
        "delete-endpoint": serving.delete_endpoint,
        "keys": (
            "Make, list and revoke the keys with which apps call models.",
            {"create": accounts.create_key, "list": accounts.list_keys, "revoke": accounts.revoke_key},
        ),
        "services": serving.services,
        "scale": serving.scale,
        "usage": accounts.usage,
        "requests": requests.requests,
        "keep-text": requests.keep_text,
    },
    "Test with your own cases": {
        "evals": (
            "Add suites of your own tests, and require them at endpoints.",
            {
                "add": evals.add,
                "add-case": requests.add_case,
                "list": evals.list_suites,
                "require": evals.require,
                "drop": evals.drop,
                "show": evals.show,
                "remove": evals.remove,
            },
        ),
        "eval": evals.eval_,
        "compare": compare.compare,
    },
    "Own things together": {
        "teams": (
            "Set and list the teams that can own models.",
            {"set": accounts.set_team, "list": accounts.list_teams},
        ),
        "transfer": accounts.transfer,
    },
    "Let users decide": {"arenas": arenas.arenas, "arena": arenas.arena, "leaderboard": arenas.leaderboard},
    "The sandbox": {"up": sandbox.up, "down": sandbox.down, "env": sandbox.env},
    "Run a platform": {
        "init": installation.init,
        "secrets": installation.secrets,
        "doctor": installation.doctor,
        "migrate": installation.migrate,
        "stress": local.stress,
    },
}


class _Command(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        """Typer would show a switch as if it took a value: `--wait <bool>`."""
        for parameter in (parameters := super().get_params(ctx)):
            if getattr(parameter, "is_flag", False):
                parameter.metavar = ""
        return parameters


class _Group(TyperGroup, _Command):
    pass


app = typer.Typer(
    cls=_Group,
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"]},
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
    epilog="Exit codes: 0 done, 1 the submitter's fault, 2 wrong usage, 3 the platform's fault.",
)
for panel, commands in _PANELS.items():
    for name, command in commands.items():
        if callable(command):
            app.command(str(name), cls=_Command, rich_help_panel=panel)(guarded(command))
            continue
        app.add_typer(
            group := typer.Typer(cls=_Group, help=command[0], no_args_is_help=True), name=name, rich_help_panel=panel
        )
        for inner_name, inner in command[1].items():
            group.command(inner_name, cls=_Command)(guarded(inner))


def _show_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def slipway(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """From a Hugging Face repo to a checked KServe InferenceService, or back to nothing with the reason.

    Example: `slipway up && slipway submit examples/smollm2.yaml --wait`
    """


def main() -> None:
    for package in ("slipway", "slipway_sandbox"):
        logger = logging.getLogger(package)
        logger.addHandler(logging.StreamHandler())
        logger.setLevel(logging.INFO)
        logger.propagate = False
    # Unwinding removes scratch folders and stops children.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    app()
