"""Every list and its page, at 1,000 submissions and at 100,000."""

import statistics
from datetime import UTC, datetime, timedelta

from benchmarks.measuring import show, timed
from tests.support.crowd import admin_http
from tests.support.hub import LocalHub
from tests.support.models import save_model
from tests.support.stack import SETTINGS, running_stack

# 200 a day, each with its run, a refused run and two pods. The newest 50 are deployed, and 20 of those have endpoints.
# Each time, all is made anew, so that ids rise with time as they do in use.
FILL = """
TRUNCATE slipway_endpoints, slipway_endpoint_changes, slipway_pods, slipway_charges CASCADE;
DELETE FROM slipway_submissions WHERE repo_slug = 'bulk';
DELETE FROM slipway_services WHERE name LIKE 'bulk-%';
DELETE FROM slipway_runs WHERE fingerprint = '';
CREATE TEMPORARY TABLE bulk AS SELECT
    n, 'bulk_v' || n AS id, 'bulk/' || n % 700 AS repo, 'dev' || n % 19 AS developer,
    CASE WHEN n > {count} - 50 THEN 'deployed' ELSE 'torndown' END AS status,
    CASE WHEN n % 7 = 0 AND n <= {count} - 50 THEN 'too_slow' END AS code,
    now() - ({count} - n) * interval '432 s' - interval '1 h' AS at
FROM generate_series(1, {count}) AS n;
INSERT INTO slipway_runs (
    dag_id, run_id, fingerprint, created_at, requested_at, attempt, cleaned_up, warnings, model_repo, developer_uid,
    submission_id, status, failure_code, failure, for_arena)
SELECT 'deploy_submission', 'run_' || n || refused, '', at, at, 1, true, '[]', repo, developer,
    CASE WHEN NOT refused THEN id END, CASE WHEN refused THEN 'failed' ELSE status END,
    CASE WHEN refused THEN 'invalid_submission' ELSE code END, CASE WHEN refused THEN '{failure}'::json END, false
FROM bulk, unnest(ARRAY[false, true]) AS refused ORDER BY n;
INSERT INTO slipway_services (name, health_alerted)
SELECT 'bulk-v' || n, false FROM bulk;
INSERT INTO slipway_submissions (
    id, service_name, current_run, deploy_run, repo_slug, model_repo, model_name, developer_uid, version, attempt,
    status, failure_code, withdrawn, was_inactive, asked, content, warnings, spec_uris, created_at,
    updated_at, attached, on_trial, reserved_gpus)
SELECT bulk.id, 'bulk-v' || n, current_run, deploy_run, 'bulk', repo, 'bulk ' || n, developer, n, 1, bulk.status,
    code, true, false, asked, content, warnings, '[]', at, at, false, false, 1
FROM (SELECT * FROM slipway_submissions LIMIT 1) AS sample, bulk ORDER BY n;
INSERT INTO slipway_pods
SELECT id || role, id, developer, role, 1, at, at, at + interval '20 min', false, at + interval '20 min', true
FROM bulk, unnest(ARRAY['quantizer', 'predictor']) AS role ORDER BY n;
INSERT INTO slipway_charges SELECT submission_id, started_at::date, developer_uid, role, 1200, 1200 FROM slipway_pods;
INSERT INTO slipway_endpoints (name, submission_id, run, generation, applied_generation, is_open, created_at)
SELECT 'e' || n % 20, id, (SELECT min(id) FROM slipway_runs), 1, 1, false, at FROM bulk WHERE n > {count} - 20;
INSERT INTO slipway_targets SELECT name, submission_id, 100 FROM slipway_endpoints;
INSERT INTO slipway_endpoint_changes (name, action, submission_id, run, at)
SELECT 'e' || n % 20, 'promote', id, (SELECT min(id) FROM slipway_runs), at FROM bulk ORDER BY n;
"""
FAILURE = '{"code": "invalid_submission", "owner": "submitter", "stage": "admit", "message": "No.", "remedy": "Fix."}'
FILTERS = ["", "cursor={cursor}", "developer=dev3", "status=deployed", "code=too_slow", "outcome=failed"]
FILTERS += ["outcome=passed", "outcome=failed&developer=dev3", "search=bulk", "search=nothing+like+it"]


def measure(scratch):
    with LocalHub() as hub, running_stack(scratch / "sandbox", SETTINGS | {"HF_ENDPOINT": hub.url}) as stack:
        stack.deploy(hub.publish(save_model(scratch / "tiny")))
        stack.sandbox.stop(
            "scheduler", "triggerer", "dag-processor", "node", "kserve", "kube_controllers", "kube_scheduler"
        )
        few, many = (time_lists(stack, count) for count in (1000, 100_000))
    for path, seconds in many.items():
        detail = f"{seconds * 1e3:.0f} against {few[path] * 1e3:.0f} ms"
        show(f"at 100,000 over 1,000: /{path}", seconds / few[path], detail, at_most=2)


def time_lists(stack, count):
    stack.sql(FILL.format(count=count, failure=FAILURE))
    stack.sql("VACUUM ANALYZE")
    [(cursor,)] = stack.sql("SELECT min(number) + 500 FROM slipway_submissions WHERE repo_slug = 'bulk'")
    since = (datetime.now(UTC) - timedelta(days=3)).date()
    paths = [f"api/{name}?{query}" for name in ("submissions", "runs") for query in FILTERS]
    paths += [f"{api}{path}" for api in ("api/", "") for path in ("endpoints", "endpoints/e1", "usage?since={since}")]
    paths += ["", "?developer=dev3", "runs", "compare"]
    with admin_http(stack) as http:

        def get(path):
            return timed(lambda: http.get(f"/slipway/{path.format(cursor=cursor, since=since)}").raise_for_status())

        return {path: statistics.median(get(path) for _ in range(25)) for path in paths}
