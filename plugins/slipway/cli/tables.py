"""The tables that commands print."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Table
from rich.text import Text

from slipway.accounts.keys import Key
from slipway.accounts.rights import Team, Transfer
from slipway.accounts.usage import TokenUsage, Usage
from slipway.arenas.arena import Arena, ArenaSummary
from slipway.cli.display import TONES, describe_labels, err, line, out, show_scores
from slipway.core.text import format_duration, format_size, printable, shorten
from slipway.evaluation.comparison import Comparison, Reply
from slipway.evaluation.suites.results import Evaluation, Suite
from slipway.reports.lists import Page, RunPage, Summary
from slipway.serving.endpoints import Endpoint, EndpointDetail, shares
from slipway.serving.kept_text import KeptText
from slipway.serving.requests import RecordedRequest
from slipway.serving.service import RunningService
from slipway.storage.pushes import Push
from slipway.submission.status import Status

if TYPE_CHECKING:
    from slipway.client.declared import Change

_TIME = "%Y-%m-%d %H:%M %Z"


def _show(
    headings: Sequence[str],
    rows: Iterable[Sequence[object]],
    empty: str,
    console: Console = out,
    *,
    spaced: bool = False,
) -> None:
    table = Table(box=None, pad_edge=False, padding=(int(spaced), 1, 0, 1))
    for heading in headings:
        table.add_column(Text(heading), no_wrap=heading in ("Submission", "Status", "Failure", "Run"), overflow="fold")
    for row in rows:
        table.add_row(*map(_cell, row))
    if not table.rows:
        console.print(empty)
        return
    (console if console.is_terminal else Console(width=250, stderr=console.stderr)).print(table, soft_wrap=False)


def _cell(value: object) -> Text:
    return Text(printable("" if value is None else str(value)), TONES[value] if isinstance(value, Status) else "")


def _show_cursor(next_cursor: int | None) -> None:
    if next_cursor:
        err.print(f"For older ones, add --cursor {next_cursor}")


def show_submissions(submissions: Iterable[Summary], console: Console = out) -> None:
    rows = [
        (
            *(row.submission_id, row.status, "not ready" if row.health and not row.health.ready else row.failure_code),
            *(
                row.model_repo,
                row.developer_uid,
                ", ".join(name + " (keeps text)" * (name in row.keeping_text) for name in row.endpoints),
                row.created_at.strftime(_TIME),
            ),
            describe_labels(row.labels),
        )
        for row in submissions
    ]
    headings = ("Submission", "Status", "Failure", "Repo", "Developer", "Endpoint", "Created", "Labels")
    _show(headings, rows, "No submissions.", console)


def show_page(page: Page) -> None:
    show_submissions(page.submissions)
    _show_cursor(page.next_cursor)


def show_runs(page: RunPage) -> None:
    rows = [
        (run.run_id, run.submission_id, run.status, run.failure_code, run.developer_uid, run.created_at.strftime(_TIME))
        for run in page.runs
    ]
    _show(("Run", "Submission", "Status", "Failure", "Developer", "Created"), rows, "No runs.")
    _show_cursor(page.next_cursor)


def show_endpoints(endpoints: Iterable[Endpoint]) -> None:
    rows = [
        (
            *(e.name, e.owner, describe_targets(e), "yes" if e.serving else "no"),
            *("open" if e.open else "needed", "kept" if e.keeps_text else "", e.previous, e.url),
        )
        for e in endpoints
    ]
    _show(("Endpoint", "Owner", "Submission", "Serving", "Key", "Text", "Previous", "Address"), rows, "No endpoints.")


def describe_targets(endpoint: Endpoint) -> str:
    return _describe_shares(endpoint.shares)


def _describe_shares(split: dict[str, float]) -> str:
    parts = (f"{name} {share:.0%}" if share else f"{name} (ended)" for name, share in split.items())
    return ", ".join(parts if len(split) > 1 else split)


def show_endpoint(endpoint: EndpointDetail) -> None:
    show_endpoints([endpoint])
    out.print()
    if endpoint.keeps_text:
        line("text", f"It keeps {endpoint.keeps_text}.", "yellow")
    if endpoint.evals:
        line("requires", ", ".join(map(str, endpoint.evals)))
    if canary := endpoint.canary:
        line("canary", f"{canary.candidate} is {canary.state}. {canary.reason or canary.progress}")
    rows = [
        (
            *(each.at.strftime(_TIME), each.action),
            _describe_shares(shares(each.weights)) if each.weights else each.submission_id,
            "automatic" if each.automatic else each.user,
            ("skipped " if each.evals and each.submission_id else "") + ", ".join(each.evals),
        )
        for each in endpoint.history
    ]
    _show(("When", "Change", "Submission", "By", "Suites"), rows, "")


def show_changes(changes: Iterable["Change"], console: Console = out) -> None:
    rows = [(each.name, each.action, each.submission_id, ", ".join(each.changed)) for each in changes]
    _show(("Name", "Action", "Submission", "Changed"), rows, "Nothing is declared.", console)


def show_services(services: Iterable[RunningService]) -> None:
    rows = [
        (
            *(each.name, each.state, ", ".join(member.submission_id for member in each.members), each.gpus_held),
            *map(format_duration, (each.gpu_seconds, each.saved_by_sharing_s, each.saved_by_sleeping_s)),
        )
        for each in services
    ]
    headings = ("Service", "State", "Submissions", "GPUs", "GPU time", "Saved by sharing", "Saved by sleeping")
    _show(headings, rows, "No services.")


def show_usage(usage: Iterable[Usage]) -> None:
    rows = [
        (each.period, each.developer_uid or "(none)", each.submissions, *(f"{s:,.0f}" for _, s in each.gpu_seconds))
        for each in usage
    ]
    headings = ("From", "Developer", "Submissions", "Quantizing, GPU s", "Serving, GPU s")
    _show(headings, rows, "No GPU time was used in that period.")


def show_token_usage(usage: Iterable[TokenUsage]) -> None:
    rows = [
        (
            e.period,
            e.key or "(none)",
            e.owner,
            e.model,
            *(f"{n:,}" for n in (e.requests, e.input_tokens, e.output_tokens)),
        )
        for e in usage
    ]
    headings = ("From", "Key", "Owner", "Model", "Requests", "Tokens in", "Tokens out")
    _show(headings, rows, "No model was called in that period.")


def show_keys(keys: Iterable[Key]) -> None:
    rows = [
        (
            *(key.name, key.owner, "(all its owner's)" if key.models is None else ", ".join(key.models)),
            *(key.requests_per_minute, key.tokens_per_minute, key.expires_at and key.expires_at.strftime(_TIME)),
            key.last_used_at.strftime(_TIME) if key.last_used_at else "never",
        )
        for key in keys
    ]
    headings = ("Key", "Owner", "Models", "Requests a minute", "Tokens a minute", "Expires", "Last used")
    _show(headings, rows, "No keys. Make one with: slipway keys create NAME")


def show_teams(teams: Iterable[Team]) -> None:
    rows = [(team.name, ", ".join(team.members)) for team in teams]
    _show(("Team", "Members"), rows, "No teams. An admin can make one with: slipway teams set NAME USER...")


def show_transfer(moved: Transfer) -> None:
    line("moved", f"from {moved.from_owner} to {moved.to_owner}", "bold green")
    kinds = ("submissions", "endpoints", "arenas", "suites", "keys", "pushes")
    _show(("What", "Names"), [(kind, ", ".join(names)) for kind in kinds if (names := getattr(moved, kind))], "")


def show_pushes(pushes: Iterable[Push]) -> None:
    rows = [
        (
            *(e.name, e.owner, format_size(e.size), e.created_at.strftime(_TIME), ", ".join(e.needed_by)),
            e.model_repo if e.is_complete else "unfinished",
        )
        for e in pushes
    ]
    _show(("Name", "Owner", "Size", "Pushed", "Needed by", "Address"), rows, "No pushes.")


def show_requests(requests: Iterable[RecordedRequest]) -> None:
    rows = [
        (
            *(f"{e.at:%m-%d %H:%M:%S %Z}", e.id, e.key, e.endpoint, e.submission_id, e.status),
            *(e.first_byte_s and f"{e.first_byte_s:.2f} s", f"{e.seconds:.2f} s", e.input_tokens, e.output_tokens),
            *(e.rating, "kept" if e.has_text else ""),
        )
        for e in requests
    ]
    headings = ("When", "Id", "Key", "Endpoint", "Submission", "Status", "First byte", "Took", "In", "Out")
    _show((*headings, "Thumb", "Text"), rows, "No requests.")


def show_request(request: RecordedRequest) -> None:
    show_requests([request])
    if request.comment:
        line("comment", request.comment)
    if request.has_text:
        err.print(f"For its text: slipway requests {request.id} --text")


def show_text(text: KeptText) -> None:
    for role, said in text.turns:
        line(role, said)


def show_suites(suites: Iterable[Suite]) -> None:
    rows = [(e.name, f"{e.cases:,}", e.owner, e.judge, e.digest[:8], e.added_at.strftime(_TIME)) for e in suites]
    headings = ("Suite", "Cases", "Owner", "Judge", "Version", "Added")
    _show(headings, rows, "No suites. Add one with: slipway evals add NAME FILE")


def show_evaluation(evaluation: Evaluation) -> None:
    def shown(score: float | None, reply: str | None) -> str:
        return f"[{score:g}] {shorten((reply or '').strip(), 300)}"

    show_scores(evaluation)
    if evaluation.against and evaluation.flipped:
        line("flipped", f"{evaluation.got_worse:,} got worse, and {evaluation.got_better:,} better. The first are:")
        rows = (
            (
                *(each.case, shorten(each.question or "", 300), shorten(each.expected or "", 300)),
                *(shown(each.score, each.reply), shown(each.against_score, each.against_reply)),
            )
            for each in evaluation.flipped
        )
        sides = evaluation.submission_id, evaluation.against.submission_id
        _show(("Case", "Question", "Expected", *sides), rows, "", spaced=True)


def show_evaluations(evaluations: Sequence[Evaluation]) -> None:
    for evaluation in evaluations:
        show_evaluation(evaluation)
    if not evaluations:
        out.print("No suite has been run on it. Run one with: slipway eval ID SUITE")


def _scored(reply: Reply) -> str:
    return ("" if reply.score is None else f"[{reply.score:.2f}] ") + reply.text.strip()


def show_comparison(comparison: Comparison) -> None:
    a, b, (low, high) = comparison.a, comparison.b, comparison.interval
    rows = [(each.message, *(_scored(reply) for reply in (each.a, each.b))) for each in comparison.rounds]
    _show(("Message", a.submission_id, b.submission_id), rows, "", spaced=True)
    out.print()
    for each in (a, b):
        cost = f", {each.gpu_seconds_per_reply:.3g} GPU s a reply at capacity" if each.gpu_seconds_per_reply else ""
        wins = f"{each.wins} wins, " if comparison.judge else ""
        line("model", f"{each.submission_id}: {wins}median latency {each.median_latency_s:.2f} s{cost}")
    if not comparison.judge:
        line("judge", "None, since neither has a reward model. For a winner, name one that has with --judge.")
        return
    line("judge", f"{comparison.reward_repo}, in {comparison.judge}; {comparison.ties} ties")
    line("win rate", f"{comparison.win_rate:.0%} for {a.submission_id} (95% interval: {low:.0%} to {high:.0%})")
    line("winner", comparison.winner or "None: the interval includes 50%.", "bold")


def show_arenas(arenas: Iterable[ArenaSummary]) -> None:
    rows = (
        (
            *(each.name, each.owner, each.members, f"{each.battles:,}"),
            *(", ".join(each.rules.guests), each.rules.voters, each.rules.endpoint),
            *(f"{each.rules.min_battles:,}", f"{each.rules.max_battles:,}"),
        )
        for each in arenas
    )
    _show(
        ("Arena", "Owner", "Members", "Votes", "Guests", "Voters", "Promotes to", "Minimum", "Cap"), rows, "No arenas."
    )


def show_leaderboard(arena: Arena) -> None:
    rows = (
        (
            each.submission_id,
            "" if each.model_name == each.submission_id else each.model_name,
            f"{each.rating:.0f} ({each.low:.0f} to {each.high:.0f})" if each.battles else "not rated yet",
            f"{each.battles:,}",
            each.latency_s and f"{each.latency_s:.2f} s",
            each.gpu_seconds_per_1000 and format_duration(each.gpu_seconds_per_1000),
            each.thumbs,
            each.state + ", best value" * each.is_best_value,
        )
        for each in arena.leaderboard
    )
    headings = "Submission", "Name", "Rating (95%)", "Battles", "Latency", "GPU time for 1,000", "Thumbs", "State"
    _show(headings, rows, "No members yet.")
    if arena.promotion or arena.winner:
        out.print(printable(arena.promotion or f"{arena.winner} won."))
