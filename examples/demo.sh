#!/bin/sh
# A model from its name alone, two variants that battle for an endpoint, and one that is refused,
# in a sandbox of their own that is removed afterwards.
set -eu
cd "$(dirname "$0")"
unset SLIPWAY_AIRFLOW_URL SLIPWAY_AIRFLOW_USERNAME SLIPWAY_AIRFLOW_PASSWORD SLIPWAY_AIRFLOW_TOKEN
SLIPWAY_HOME=$(mktemp -d)
export SLIPWAY_HOME
trap 'slipway down && rm -rf "$SLIPWAY_HOME"' EXIT
trap 'exit 130' INT TERM

show() { printf '\n$ %s\n' "$*" >&2; "$@"; }

refused() {
    code=0
    show "$@" > "$SLIPWAY_HOME/refusal" || code=$?
    cat "$SLIPWAY_HOME/refusal"
    [ "$code" = 1 ] && grep -q too_slow "$SLIPWAY_HOME/refusal"
}

# Where conda-forge has no builds of the servers, this says so and the demo does without them.
if ! python -c 'from slipway_sandbox.installing import install_if_built; exit(not install_if_built())'; then
    show slipway try name-only.yaml
    refused slipway try too-slow.yaml
    exit
fi

export SLIPWAY_JUDGE_INTERVAL_S=20
show slipway up
show slipway submit name-only.yaml --wait --run-id demo
url=$(slipway status demo --json | python -c 'import json, sys; print(json.load(sys.stdin)["service"]["url"])')
OPENAI_API_KEY=$(show slipway keys create demo --json | python -c 'import json, sys; print(json.load(sys.stdin)["key"])')
export OPENAI_API_KEY
show python ask.py "$url" > "$SLIPWAY_HOME/answer"
cat "$SLIPWAY_HOME/answer"
# The question, an answer of several lines, and the model's own end.
[ "$(grep -c . "$SLIPWAY_HOME/answer")" -ge 5 ]
grep -q 'finish_reason: stop' "$SLIPWAY_HOME/answer"
id=$(slipway status demo --json | python -c 'import json, sys; print(json.load(sys.stdin)["submission_id"])')
show slipway resubmit "$id" --set max_input_tokens=128 --sweep max_output_tokens=4,16 --arena demo --wait
show slipway arena demo --endpoint assistant
show python vote.py "${url%/submissions/*}" demo
refused slipway submit too-slow.yaml --wait
# The judge has its turn within seconds.
tries=30
until slipway endpoints --json | grep -q assistant; do
    [ $((tries -= 1)) -gt 0 ] && sleep 2 || exit 1
done
show slipway leaderboard demo
show slipway endpoints
show slipway services
show slipway list
show slipway usage
show slipway usage --tokens
