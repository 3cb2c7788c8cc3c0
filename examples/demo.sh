#!/bin/sh
# A model from its name alone, two variants that battle for an endpoint, and a worse one that is kept from it,
# in a sandbox of their own that is removed afterwards.
set -eu
cd "$(dirname "$0")"
unset SLIPWAY_AIRFLOW_URL SLIPWAY_AIRFLOW_USERNAME SLIPWAY_AIRFLOW_PASSWORD SLIPWAY_AIRFLOW_TOKEN
SLIPWAY_HOME=$(mktemp -d)
export SLIPWAY_HOME

finish() {
    code=$?
    slipway down
    case $code in
        0 | 130) rm -rf "$SLIPWAY_HOME" ;;
        *) echo "The demo failed, for the reason above. Its sandbox's logs are kept in $SLIPWAY_HOME." >&2 ;;
    esac
}
trap finish EXIT
trap 'exit 130' INT TERM

fail() { printf '\n%s\n' "$1" >&2; exit 1; }

show() {
    printf '\n$ %s\n' "$*" >&2
    "$@" || fail "That command exited with $?."
}

refused() {
    expected=$1
    shift
    printf '\n$ %s\n' "$*" >&2
    code=0
    "$@" > "$SLIPWAY_HOME/refusal" || code=$?
    cat "$SLIPWAY_HOME/refusal"
    [ "$code" = 1 ] && grep -q "$expected" "$SLIPWAY_HOME/refusal" || fail "That submission should have been refused as $expected."
}

field() { python -c "import json, sys; print(json.load(sys.stdin)$1)"; }

# Where conda-forge has no builds of the servers, this says so and the demo does without them.
if ! python -c 'from slipway_sandbox.installer import install_if_built; exit(not install_if_built())'; then
    show slipway try name-only.yaml
    refused too_slow slipway try too-slow.yaml
    exit
fi

# On a CPU, the gate's long prompts would take over a minute.
export SLIPWAY_MAX_INPUT_TOKENS=256 SLIPWAY_JUDGE_INTERVAL_S=10
show slipway up
show slipway submit name-only.yaml --wait --run-id demo
report=$(slipway status demo --json)
url=$(printf %s "$report" | field '["service"]["url"]')
OPENAI_API_KEY=$(show slipway keys create demo)
export OPENAI_API_KEY
show python ask.py "$url" > "$SLIPWAY_HOME/answer"
cat "$SLIPWAY_HOME/answer"
[ "$(grep -c . "$SLIPWAY_HOME/answer")" -ge 5 ] && grep -q 'finish_reason: stop' "$SLIPWAY_HOME/answer" ||
    fail "The model should have answered in several lines, and then stopped by itself."
# With temperature 0 both variants write the same words, so the longer limit wins every battle.
show slipway resubmit "$(printf %s "$report" | field '["submission_id"]')" \
    --set max_input_tokens=128 --set temperature=0 --sweep max_output_tokens=4,16 --arena demo --wait
show slipway arena demo --endpoint assistant --min-battles 10
show python vote.py "${url%/submissions/*}" demo
show slipway evals add capitals capitals.csv
tries=90
until slipway endpoints --json | grep -q assistant; do
    if [ $((tries -= 1)) = 0 ]; then
        slipway leaderboard demo
        fail "After three minutes, the arena's winner has not reached the endpoint assistant."
    fi
    sleep 2
done
show slipway leaderboard demo
show slipway evals require assistant capitals --wait
# Cut off after three tokens, it never gets to the city's name.
winner=$(slipway endpoints assistant --json | field '["submission_id"]')
refused eval_worse slipway resubmit "$winner" --set max_output_tokens=3 --set endpoint=assistant --wait
show slipway endpoints
show slipway services
show slipway list
show slipway usage
show slipway usage --tokens
