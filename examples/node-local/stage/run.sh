#!/usr/bin/env bash
# Body: a file on shared storage. Copies it to this host.
set -euo pipefail

cat -- "$1" >"$VTASK_DIR/raw"
echo "$VTASK_DIR/raw" >"$WORK_DIR/input-files.txt"
scalebox task add -- "${1##*/}"
