#!/usr/bin/env bash
# Body: a directory. Splits its files into batches, and emits one task for each batch.
set -euo pipefail
shopt -s nullglob

root=$(realpath -e -- "$1")
unreadable=$(find "$root" \( -type f -o -type d \) ! -readable -printf 'cannot read %p\n' -prune)
if [[ -n $unreadable ]]; then
    echo "$unreadable" >&2
    exit 1
fi

mkdir -p -- "$RESULTS"
job=$(realpath -- "$RESULTS")/$APP_ID-$TASK_ID
rm -rf -- "$job"
mkdir -- "$job"

# Only files that share their size with another can be duplicates.
find "$root" -type f -size +0 -printf '%20s%p\0' |
    LC_ALL=C sort -z | LC_ALL=C uniq -z -D -w 20 | cut -z -b 21- |
    split -t '\0' -l "$FILES_PER_TASK" - "$job/batch-"

batches=("$job"/batch-*)
if ((${#batches[@]} == 0)); then
    rmdir -- "$job"
else
    printf '%s\n' "${batches[@]}" >"$WORK_DIR/sink-tasks.txt"
fi
