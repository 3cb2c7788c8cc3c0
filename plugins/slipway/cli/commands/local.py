"""Commands that need no Airflow."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from slipway.cli.connection import adopt, adopt_sandbox, connect
from slipway.cli.conventions import AsJson, File, MinScore, emit, exit_for, is_address, print_json, read_file
from slipway.cli.display import line, show_architectures, show_report, show_stress, show_validation
from slipway.cli.submission_files import (
    Fleet,
    conclude_all,
    read_argument,
    read_submission,
    validate_all,
    with_conflicts,
)
from slipway.core.errors import Code, SlipwayError
from slipway.core.findings import Finding
from slipway.planning.workload import STANDARD_INPUT_TOKENS, STANDARD_OUTPUT_TOKENS, Workload
from slipway.reports.report import Report
from slipway.serving.service import Service
from slipway.settings import ClientSettings, Settings
from slipway.submission.intake.validate import Validation


def validate(file: Fleet, as_json: AsJson = False) -> None:
    """Check a submission offline, or a whole fleet as `apply` takes it.

    Example: `slipway validate examples/smollm2.yaml`
    """
    adopt_sandbox()
    if len(found := validate_all(file, Settings.load())) == 1 and not file.is_dir():
        _conclude(next(iter(found.values())), as_json)
    conclude_all(with_conflicts(found), as_json)


def preflight(
    file: File,
    as_json: AsJson = False,
    remote: Annotated[bool, typer.Option("--remote", help="Have Airflow check it, with your rights there.")] = False,
) -> None:
    """Check a submission and its repos, without downloading weights. A repo may be a folder.

    Example: `slipway preflight examples/smollm2.yaml`
    """
    if remote:
        with connect() as client:
            _conclude(client.preflight(read_submission(file)), as_json)
    from slipway.cli.trial import check_file

    adopt_sandbox()
    try:
        validation = check_file(read_file(file), Settings.load())
    except SlipwayError as error:
        validation = Validation(errors=(Finding.of(error),))
    _conclude(validation, as_json)


def architectures(as_json: AsJson = False) -> None:
    """List the families of model that can be served, by the `model_type` in their config.json.

    Example: `slipway architectures`
    """
    from slipway.checkpoint.family.architectures import ARCHITECTURES

    listed = [
        {"model_type": name, "quantized": family.quantizable, "on_vllm": family.on_vllm.value}
        | ({"images_on_vllm": family.images_on_vllm.value} if family.images_on_torch else {})
        for name, family in sorted(ARCHITECTURES.items())
    ]
    emit(listed, as_json, show_architectures)


def _conclude(validation: Validation, as_json: bool) -> None:
    emit(validation, as_json, show_validation)
    raise typer.Exit(Code(validation.errors[0].code).owner.exit_code if validation.errors else 0)


def try_(
    file: Annotated[str, typer.Argument(help="JSON, YAML or a copied record; - for stdin; or just a folder or repo.")],
    suite: Annotated[Path | None, typer.Option(exists=True, dir_okay=False, help="A suite's file, to run too.")] = None,
    min_score: MinScore = None,
    serve: Annotated[bool, typer.Option("--serve", help="Keep serving it until Ctrl-C, and print where.")] = False,
    port: Annotated[int | None, typer.Option(min=1, max=65_535, help="On 127.0.0.1. Default: a free one.")] = None,
    as_json: AsJson = False,
) -> None:
    """Preflight, quantize, serve and stress-check in a scratch folder, with no Airflow or cluster.

    Example: `slipway try examples/smollm2.yaml --serve`
    """
    from slipway.cli.local_model import TrialSuite
    from slipway.cli.trial import trying
    from slipway_sandbox.cpu_settings import CPU_SETTINGS
    from slipway_sandbox.home import is_free

    if min_score is not None and not suite:
        raise typer.BadParameter("It needs --suite.", param_hint="--min-score")
    if port and not is_free(port):
        raise typer.BadParameter("Another program listens there.", param_hint="--port")
    adopt(CPU_SETTINGS)
    cases = TrialSuite(suite, min_score) if suite else None
    with trying(lambda: read_argument(file), Settings.load(), cases, port) as (report, served):
        if not (serve and served):
            emit(report, as_json, show_report)
            exit_for(report.failure)
        service = Service(name=str(report.submission_id), url=served.url)
        emit(report.model_copy(update={"service": service}), as_json, lambda _: _show_served(report, served.url))
        sys.stdout.flush()
        served.wait()
    exit_for(report.failure)


def _show_served(report: Report, url: str) -> None:
    show_report(report)
    line("serving", f"{url}/v1 has OpenAI's API, for the model `default` and any key. Ctrl-C ends it.", "bold green")
    line("try", f"slipway chat {url}")


def stress(
    url: Annotated[str, typer.Argument(help="A predictor's address, or its whole `:predict` URL.")],
    max_latency_s: Annotated[float | None, typer.Option(min=0, help="The limit. Default: the platform's.")] = None,
    input_tokens: Annotated[int, typer.Option(min=1, max=65_536, help="The window to fill.")] = STANDARD_INPUT_TOKENS,
    output_tokens: Annotated[int, typer.Option(min=1, help="The longest reply to ask for.")] = STANDARD_OUTPUT_TOKENS,
    as_json: AsJson = False,
) -> None:
    """Run the stress gate against any KServe V1 predictor. The gate's settings apply, and `SLIPWAY_API_KEY` is sent.

    Example: `slipway stress http://127.0.0.1:8080 --max-latency-s 4`
    """
    from slipway.evaluation.gate.check import run_gate
    from slipway.evaluation.gate.load import find_predict_url

    if not is_address(url):
        raise typer.BadParameter("It must begin with http:// or https://.", param_hint="URL")
    adopt_sandbox()
    settings = Settings.load()
    workload = Workload(input_tokens=input_tokens, output_tokens=output_tokens)
    headers = {"Authorization": f"Bearer {key.get_secret_value()}"} if (key := ClientSettings.load().api_key) else None
    url, limit_s = find_predict_url(url, headers), max_latency_s or settings.max_latency_s
    measured, fault = run_gate(url, workload, limit_s, settings, None, headers)
    failure = fault.at("stress_check") if fault else None
    if as_json:
        print_json({"ok": fault is None, "stress": measured, "failure": failure})
    else:
        show_stress(measured)
        line(*(("failed", str(failure), "bold red") if failure else ("ok", "It passes the gate.", "bold green")))
    exit_for(failure)
