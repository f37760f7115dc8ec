#!/usr/bin/env bash
# Body: the job's directory. Writes the groups of equal files, with a blank line between groups, and says where.
# A newline in a name is written as \n, so that each file has one line.
set -euo pipefail
export LC_ALL=C

job=$1
report=$job.txt
find "$job" -name '*.sums' -exec cat {} + | sort -z | uniq -z -w 64 --all-repeated=separate |
    cut -z -b 67- | sed -z 's/\n/\\n/g' | tr '\0' '\n' >"$report"

echo "$job" >"$WORK_DIR/removed-files.txt"
echo "$report" >"$WORK_DIR/output-files.txt"
files=$(grep -c . "$report" || (($? == 1)))
echo "$files files have a duplicate; they are listed in $report"
