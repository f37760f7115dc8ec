#!/usr/bin/env bash
# $1 is the task's body. Each line of sink-tasks.txt becomes a task of the next module when this one succeeds.
set -euo pipefail

read -ra words <<<"$1"
for word in "${words[@]}"; do
    # Two tasks may not emit the same body, so each puts its own id before the word.
    echo "$TASK_ID:$word" >>"$WORK_DIR/sink-tasks.txt"
done
