"""What commands show a person. Other people's text is never read as markup or as terminal escapes."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TaskID, TimeRemainingColumn, TransferSpeedColumn
from rich.text import Text

from slipway.core.findings import Finding
from slipway.core.text import format_duration, format_size, printable
from slipway.evaluation.stress import Stress
from slipway.evaluation.suites.results import Evaluation
from slipway.reports.report import Report
from slipway.submission.intake.validate import Validation

out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)

TONES = {"pending": "blue", "deployed": "green", "failed": "red", "inactive": "yellow", "torndown": "dim"}


def line(label: str, text: str, tone: str = "dim") -> None:
    out.print(Text.assemble((f"{label:<9} ", tone), printable(text).strip().replace("\n", "\n" + " " * 10)))


def _findings(label: str, findings: Iterable[Finding], tone: str) -> None:
    for finding in findings:
        line(label, f"{finding} [{finding.code}]", tone)


def show_validation(validation: Validation) -> None:
    _findings("error", validation.errors, "bold red")
    _findings("warning", validation.warnings, "yellow")
    if validation.submission:
        line("ok", f"{validation.submission.model_repo} can be submitted.", "bold green")


def show_architectures(families: list[dict[str, Any]]) -> None:
    for family in families:
        on_vllm, note = f"on vLLM: {family['on_vllm']}", "" if family["quantized"] else "served unquantized"
        if "images_on_vllm" in family:
            note = f"with images: {family['images_on_vllm']}  {note}"
        out.print(f"{family['model_type']:<28}{on_vllm:<26}{note}".rstrip())


def show_stress(stress: Stress) -> None:
    measured = f"{stress.percentile}th percentile {stress.percentiles[str(stress.percentile)]:.2f} s"
    counts = f"{stress.requests} requests, {stress.failed} failed"
    line("latency", f"{measured} against a limit of {stress.limit_s:g} s; mean {stress.mean_s:.2f} s; {counts}")
    if stress.workload:
        proof = f"; one prompt of the full window took {stress.full_window_s:.1f} s" if stress.full_window_s else ""
        line("workload", f"{stress.workload}{proof}")
    if stress.requests_per_s:
        tokens = f" and {stress.tokens_per_s:,.0f} tokens" if stress.tokens_per_s else ""
        rates = f"{stress.requests_per_s:.3g} requests{tokens} a second"
        line("capacity", f"{rates} on one replica, {stress.concurrency} at once")
    if stress.bits_per_byte is not None:
        drift = "" if stress.drift is None else f"; drift from the build's own figures {stress.drift:.3f}"
        line("fidelity", f"{stress.bits_per_byte:.2f} bits per byte of a fixed text{drift}")
    if stress.reply_loss is not None:
        line("replies", f"The model gives its own replies a loss of {stress.reply_loss:.2f} nats a token.")


def show_scores(evaluation: Evaluation) -> None:
    against = f"\n{other.submission_id}: {other.summary}" if (other := evaluation.against) else ""
    refused = f" It refuses {evaluation.refused:,} cases, such as for their length." if evaluation.refused else ""
    heading = f"{evaluation.suite}, {evaluation.cases:,} cases: {evaluation.verdict.replace('_', ' ')}"
    said = f"{evaluation.submission_id}: {evaluation.summary}{against}\n{evaluation.reason} {evaluation.sensitivity}"
    line("suite", f"{heading}\n{said.rstrip()}{refused}", "bold red" if evaluation.failure else "dim")


def describe_labels(labels: dict[str, str]) -> str:
    return ", ".join(f"{name}={value}" for name, value in labels.items())


def show_report(report: Report) -> None:
    name = report.submission_id or str(report.run_id)
    out.print(Text.assemble((name, "bold"), " ", (report.status, TONES[report.status])))
    if failure := report.failure:
        headline = f"{failure.code} at {failure.stage}, {failure.blame}"
        line("failure", f"{headline}\n{failure.message}", "bold red")
        line("remedy", failure.remedy, "bold")
    _findings("warning", report.warnings, "yellow")
    if report.service:
        line("service", f"{report.service.name}{' (shared)' * report.service.shared} at {report.service.url}")
        if report.service.wake_s:
            line("waking", f"Its last wake took {format_duration(report.service.wake_s)}.")
        line("key", "Apps need one: slipway keys create NAME")
    if health := report.health:
        state = (
            "Waking"
            if health.waking
            else "Asleep"
            if health.asleep
            else "Ready"
            if health.ready
            else f"Not ready: {health.reason}"
        )
        line("health", f"{state} (seen {health.at:%Y-%m-%d %H:%M %Z})", "dim" if health.ready else "bold red")
    if report.service and report.submission and (formatter := report.submission.formatter):
        params, template = (
            report.submission.generation_params,
            "its own chat template" if formatter.native else "five templates",
        )
        line("prompts", f"{template}; up to {params.max_input_tokens:,} tokens in and {params.max_output_tokens:,} out")
    if report.service and report.abilities:
        line("it can do", ", ".join(report.abilities.claimed).replace("_", " "))
    if report.endpoints:
        line("endpoint", ", ".join(report.endpoints))
    if report.submission and report.submission.labels:
        line("labels", describe_labels(report.submission.labels))
    if report.arena:
        line("arena", report.arena.name + (f": retired. {report.arena.retired}" if report.arena.retired else ""))
    if report.thumbs:
        line("thumbs", str(report.thumbs))
    if report.replicas and (report.replicas.ready is not None or report.replicas.max > 1):
        line("replicas", str(report.replicas))
    for build in report.builds:
        sizes = (
            f", {format_size(build.source_bytes or 0)} to {format_size(build.stored_bytes)}"
            if build.stored_bytes
            else ""
        )
        calibrated, reused = ", calibrated" if build.calibrated else "", ", reused" if build.reused else ""
        kl = f", KL {build.kl:.3g}" if build.kl else ""
        line(build.kind, f"{build.repo} at {build.commit[:8]}, profile {build.profile}{calibrated}{sizes}{kl}{reused}")
    if report.stress:
        show_stress(report.stress)
        for reply in report.stress.sample_replies[:1]:
            line("it said", reply)
    for evaluation in report.evals:
        show_scores(evaluation)
    if (used := report.gpu_seconds).quantize or used.serve:
        line("GPU time", f"{format_duration(used.quantize)} quantizing, {format_duration(used.serve)} serving")
    if report.stages:
        line("stages", ", ".join(f"{stage.name} {stage.seconds:.1f} s" for stage in report.stages))
    for each in report.tries[:-1]:
        said = f"{each.failure.code} at {each.failure.stage}" if each.failure else "passed"
        line("earlier", f"{each.run_id}, try {each.number}: {said}")
    if report.run_id:
        line("run", report.run_id)


def show_outcomes(reports: Iterable[Report]) -> None:
    for report in reports:
        name = f" ({report.submission.model_name})" if report.submission else ""
        failure = f": {report.failure.message} {report.failure.remedy}" if report.failure else ""
        line(report.status, f"{report.submission_id or report.run_id}{name}{failure}", TONES[report.status])


@contextmanager
def progress() -> Iterator[Callable[[Report], None]]:
    """A line for each stage as it ends, under a spinner for the current one."""
    shown: set[object] = set()
    with err.status("waiting for Airflow") as spinner:

        def update(report: Report) -> None:
            for stage in report.stages:
                if stage.running:
                    spinner.update(Text(f"{stage.name} {stage.seconds:.0f} s"))
                elif stage.name not in shown:
                    shown.add(stage.name)
                    failed = report.failure is not None and report.failure.stage == stage.name
                    mark = ("failed", "red") if failed else ("done  ", "green")
                    err.print(Text.assemble("  ", mark, f" {stage.name:<16}{stage.seconds:6.1f} s"))

        yield update


@contextmanager
def push_progress() -> Iterator[Callable[[str, int, int], None]]:
    """A bar for reading a folder, and one for sending it."""
    columns = "{task.description}", BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn()
    bars, tasks = Progress(*columns, console=err, redirect_stdout=False), dict[tuple[str, int], TaskID]()

    def update(doing: str, done: int, whole: int) -> None:
        if (doing, whole) not in tasks:
            bars.start()
            tasks[doing, whole] = bars.add_task(doing, total=whole, completed=done)
        bars.update(tasks[doing, whole], completed=done)

    try:
        yield update
    finally:
        if tasks:
            bars.stop()
