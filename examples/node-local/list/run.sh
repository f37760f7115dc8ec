#!/usr/bin/env bash
# Body: a directory. Emits one task for each of its files, or for the first MOST_FILES of them.
set -euo pipefail

source=$(realpath -e -- "$1")
find "$source" -maxdepth 1 -type f -print0 | LC_ALL=C sort -z | sed -zn "1,${MOST_FILES/all/\$}p" | scalebox task add -0
