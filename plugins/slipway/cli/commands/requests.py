"""Commands for the record of requests, and for kept text."""

from typing import Annotated

import typer

from slipway.cli.connection import connect
from slipway.cli.conventions import AsJson, emit
from slipway.cli.display import line
from slipway.cli.tables import show_request, show_requests, show_suites, show_text
from slipway.serving.kept_text import TextRule

_ID_HELP = "An answer's `id`, or its `x-request-id`."


def requests(
    request_id: Annotated[str | None, typer.Argument(metavar="[ID]", help=_ID_HELP)] = None,
    endpoint: Annotated[str | None, typer.Option(help="Only this endpoint's.")] = None,
    since: Annotated[str | None, typer.Option(metavar="TIME", help="Such as 1h. Default: the whole week.")] = None,
    failed: Annotated[bool, typer.Option("--failed", help="Only those with a status of 400 or more.")] = False,
    disliked: Annotated[bool, typer.Option("--disliked", help="Only those with a thumb down.")] = False,
    before: Annotated[str | None, typer.Option(metavar="AT", help="The `at` where the last page ended.")] = None,
    limit: Annotated[int, typer.Option(min=1, max=1000, help="The most to show.")] = 100,
    text: Annotated[bool, typer.Option("--text", help="Show that request's conversation, if it was kept.")] = False,
    as_json: AsJson = False,
) -> None:
    """Find a request by its id, or list those to your models, newest first.

    Example: `slipway requests --endpoint chat --since 1h --failed`
    """
    if text and not request_id:
        raise typer.BadParameter("It needs a request's id.", param_hint="--text")
    with connect() as client:
        if request_id and text:
            emit(client.kept_text(request_id), as_json, show_text)
        elif request_id:
            emit(client.request(request_id), as_json, show_request)
        else:
            filters = {"endpoint": endpoint, "since": since, "failed": failed, "disliked": disliked, "before": before}
            emit(client.requests(limit=limit, **filters), as_json, show_requests)


def keep_text(
    endpoint: Annotated[str, typer.Argument(help="An endpoint of yours.")],
    disliked: Annotated[bool, typer.Option("--disliked", help="Keep answers that get a thumb down.")] = False,
    sample: Annotated[float | None, typer.Option(min=1e-6, max=1, help="Keep this share of all answers.")] = None,
    off: Annotated[bool, typer.Option("--off", help="Keep none, and delete what was kept.")] = False,
    days: Annotated[int, typer.Option(min=1, max=7, help="How long each is kept.")] = 7,
    as_json: AsJson = False,
) -> None:
    """Have an endpoint keep some conversations, which only its owner can read. By default it keeps none.

    Example: `slipway keep-text chat --disliked`
    """
    if disliked + bool(sample) + off != 1:
        raise typer.BadParameter("Give one of --disliked, --sample and --off.")
    which = {"keep": "sample", "share": sample} if sample else {"keep": "disliked"}
    rule = None if off else TextRule.model_validate(which | {"days": days})
    with connect() as client:
        changed = client.keep_text(endpoint, rule)
    emit(changed, as_json, lambda _: line("done", f"{endpoint} keeps {rule or 'no text'}.", "bold green"))


def add_case(
    suite: Annotated[str, typer.Argument(help="A suite's name. A new one makes a suite.")],
    request_id: Annotated[str, typer.Argument(metavar="ID", help=_ID_HELP)],
    expected: Annotated[str | None, typer.Option(help="The whole reply that is right.")] = None,
    contains: Annotated[str | None, typer.Option(help="What a right reply contains, in any case.")] = None,
    as_json: AsJson = False,
) -> None:
    """Add a kept conversation to a suite.

    With neither option, a reply must differ from an answer that was disliked, or equal one that was liked.

    Example: `slipway evals add-case capitals chatcmpl-1f0c9e2 --contains Canberra`
    """
    asserts = [{"type": "icontains", "value": contains}] if contains else []
    with connect() as client:
        added = client.add_case(request_id, suite, expected=expected, asserts=asserts)
    emit(added, as_json, lambda _: show_suites([added]))
