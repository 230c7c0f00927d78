#!/bin/sh
# Launches the embedded example, runs a job that makes it grow, and tears it down. Usage: demo.sh MUSTER
set -eu
muster=$1
config=example-configs/embedded.yaml
# A home of its own, so that the demo cannot meet a cluster of yours that has the same name.
MUSTER_HOME=$(mktemp -d "${TMPDIR:-/tmp}/muster-demo.XXXXXX")
export MUSTER_HOME

show() {
  printf '\n$ muster %s\n' "$*" || true
  "$muster" "$@"
}

finish() {
  code=$?
  trap '' INT TERM HUP PIPE
  # The second try is for a terminal or a pipe that has gone away.
  if show down "$config" -y || "$muster" down "$config" -y >/dev/null 2>&1; then
    rm -rf "$MUSTER_HOME"
    exit "$code"
  fi
  echo "The cluster may still be running. End it with: MUSTER_HOME=$MUSTER_HOME $muster down $config" >&2
  exit 1
}
trap finish EXIT
trap 'exit 129' HUP
trap 'exit 130' INT
trap 'exit 141' PIPE
trap 'exit 143' TERM

show up "$config" -y
show submit "$config" example-configs/demo_job.py
show status "$config"
