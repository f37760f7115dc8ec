#!/usr/bin/env bash
# Body: the file's name. Copies the result to shared storage, where it never has its final name half-written.
set -euo pipefail

mkdir -p -- "$RESULTS"
partial=$RESULTS/.partial-$TASK_ID-$TASK_ATTEMPT
cp -- "$VTASK_DIR/packed" "$partial"
mv -f -- "$partial" "$RESULTS/$1.gz"
echo "$VTASK_DIR/packed" >"$WORK_DIR/output-files.txt"
