#!/usr/bin/env bash
# Body: a file with a list of files. Hashes them; the last batch to finish starts the report.
set -euo pipefail

batch=$1
job=${batch%/*}
xargs -0 sha256sum -z -- <"$batch" >"$batch.sums"

# A retry of this task gets the same answer and does not count twice, so the join fires exactly once.
left=$(scalebox semaphore decrement "batches-left:${job##*/}")
if ((left == 0)); then
    echo "report,$job" >"$WORK_DIR/sink-tasks.txt"
fi
