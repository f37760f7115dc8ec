#!/bin/sh
# One agent for the life of a Slurm job. The server sets the variables; the token comes in the environment.
# shellcheck disable=SC2154

# Not sbatch's --output, which reads % and \ in a path, and fails the job on a node that lacks the directory.
if [ -w "$log_dir" ]; then exec 2>"$log_dir/$SLURM_JOB_ID.log"; fi
SCALEBOX_HOME=$(mktemp -d "${TMPDIR:-/tmp}/scalebox-job-XXXXXX") || exit
export SCALEBOX_HOME

# A site need not confine a job to what it was granted. One that does not count memory grants 0 or 1 MB.
set -- --resource "cpu=$SLURM_CPUS_ON_NODE"
megabytes=${SLURM_MEM_PER_NODE:-$((${SLURM_MEM_PER_CPU:-0} * SLURM_CPUS_ON_NODE))}
if [ "$megabytes" -gt 1 ]; then set -- "$@" --resource "mem_gb=$((megabytes * 10000 / 1024))e-4"; fi

# Slurm's TERM reaches the agent too. This shell stays to clear up after it.
trap : TERM
"$binary" agent --name "$host" --cluster "$cluster" --time-limit "$seconds" --leaves-when-forgotten "$@" \
    --label "$job_label=$SLURM_JOB_ID" --label "$node_label=${SLURMD_NODENAME:-$(uname -n)}"
status=$?
trap '' TERM
chmod -R u+rwX "$SCALEBOX_HOME"
rm -rf "$SCALEBOX_HOME"
exit "$status"
