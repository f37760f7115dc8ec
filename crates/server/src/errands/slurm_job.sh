#!/bin/sh
# One agent for the life of a Slurm job. The server sets the variables; the token comes in the environment.
# shellcheck disable=SC2154

# Not sbatch's --output, which reads % and \ in a path, and fails the job on a node that lacks the directory.
if [ -w "$log_dir" ]; then exec 2>"$log_dir/$SLURM_JOB_ID.log"; fi
SCALEBOX_HOME=$(mktemp -d "${TMPDIR:-/tmp}/scalebox-job-XXXXXX") || exit
export SCALEBOX_HOME

# Slurm's TERM reaches the agent too. This shell stays to clear up after it.
trap : TERM
"$binary" agent --name "$host" --cluster "$cluster" --time-limit "$seconds" --leaves-when-forgotten \
    --label "$job_label=$SLURM_JOB_ID" --label "$node_label=${SLURMD_NODENAME:-$(uname -n)}"
status=$?
trap '' TERM
chmod -R u+rwX "$SCALEBOX_HOME"
rm -rf "$SCALEBOX_HOME"
exit "$status"
