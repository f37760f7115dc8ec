#!/usr/bin/env bash
# Body: a directory. Emits one task for each of its first MOST_FILES files.
set -euo pipefail

find "$(realpath -e -- "$1")" -maxdepth 1 -type f -readable -print0 |
    LC_ALL=C sort -z | sed -zn "1,${MOST_FILES}p" | scalebox task add -0
