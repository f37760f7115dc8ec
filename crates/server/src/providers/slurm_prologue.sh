#!/bin/sh
# The start of every Slurm job's script, which batch_job.sh follows.
# shellcheck disable=SC2034,SC2154
job_id=$SLURM_JOB_ID
node=$SLURMD_NODENAME
export SCALEBOX_WHOLE_NODE="$has_whole_node"

# A site need not confine a job to what it was granted. One that does not count memory grants 0 or 1 MB.
set -- --resource "cpu=$SLURM_CPUS_ON_NODE"
# Slurm before 21.08 only lists a job's GPUs.
gpus=${SLURM_GPUS_ON_NODE:-$(echo "$SLURM_JOB_GPUS" | tr , ' ' | wc -w)}
megabytes=${SLURM_MEM_PER_NODE:-$((${SLURM_MEM_PER_CPU:-0} * SLURM_CPUS_ON_NODE + ${SLURM_MEM_PER_GPU:-0} * gpus))}
if [ "$megabytes" -gt 1 ]; then set -- "$@" --resource "mem_gb=$((megabytes * 10000 / 1024))e-4"; fi
