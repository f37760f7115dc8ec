#!/bin/sh
# The start of the script of every job that a backend's `submit` command queues, which batch_job.sh follows.
# shellcheck disable=SC2034,SC2154
# Grid Engine reads the next line. It would use its queue's shell, which may be csh.
#$ -S /bin/sh
job_id=$name
node=

# The token serves one start, so a job that the batch system runs again, or that the server has given up, ends here.
SCALEBOX_JOIN=$(cat "$job_dir/token") || exit
export SCALEBOX_JOIN
rm -f "$job_dir/token"
trap 'touch "$job_dir/ended" 2>/dev/null' EXIT

# Grid Engine does not confine a job to its slots.
set --
if [ "$system" = gridengine ]; then set -- --resource "cpu=$NSLOTS"; fi
