#!/bin/sh
# Launches examples/two-nodes on this machine, with a state folder and a server that it removes afterwards.
set -eu

SKYHOP_HOME=$(mktemp -d "${TMPDIR:-/tmp}/skyhop-demo.XXXXXX")
# An empty config, so that the user's own has no say in the demo.
SKYPILOT_CONFIG=$SKYHOP_HOME/config.yaml
export SKYHOP_HOME SKYPILOT_CONFIG SKYHOP_NO_SSH_CONFIG=1
unset SKYHOP_SERVER_CONFIG SKYPILOT_PROJECT_CONFIG SKYHOP_RUN_DIR
# Nor may it reach a team's server, or its database, that this shell is pointed at.
unset SKYHOP_API_SERVER_ENDPOINT SKYPILOT_API_SERVER_ENDPOINT SKYHOP_DB_URL SKYPILOT_DB_CONNECTION_URI

clean_up() {
    trap '' INT TERM HUP
    skyhop down --yes demo >/dev/null 2>&1 || true
    skyhop api stop >/dev/null 2>&1 || true
    rm -rf "$SKYHOP_HOME"
}
trap clean_up EXIT
trap 'exit 130' INT TERM HUP

show() {
    printf '\n$ %s\n' "$*"
    "$@"
}

: >"$SKYPILOT_CONFIG"
cd "$(dirname "$0")/two-nodes"
show skyhop launch -y -c demo task.yaml --infra local
show skyhop exec demo -- ls
show skyhop queue demo
show skyhop status
show skyhop down -y demo
