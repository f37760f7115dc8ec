#!/usr/bin/env bash
# $1 is the task's body. Each line of sink-tasks.txt becomes a task of the next module when this one succeeds.
set -euo pipefail
tr -s ' ' '\n' <<<"$1" >"$WORK_DIR/sink-tasks.txt"
