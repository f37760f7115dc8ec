#!/usr/bin/env bash
# Body: the file's name. Compresses the local copy, and touches no shared storage.
set -euo pipefail

gzip --fast <"$VTASK_DIR/raw" >"$VTASK_DIR/packed"
# The engine removes it once this success is durable, so a retry still finds it.
echo "$VTASK_DIR/raw" >"$WORK_DIR/removed-files.txt"
scalebox task add -- "$1"
