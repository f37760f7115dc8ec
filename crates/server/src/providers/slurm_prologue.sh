#!/bin/sh
# The start of every Slurm job's script, which batch_job.sh follows.
# shellcheck disable=SC2034
job_id=$SLURM_JOB_ID
node=$SLURMD_NODENAME

# A site need not confine a job to what it was granted. One that does not count memory grants 0 or 1 MB.
set -- --resource "cpu=$SLURM_CPUS_ON_NODE"
megabytes=${SLURM_MEM_PER_NODE:-$((${SLURM_MEM_PER_CPU:-0} * SLURM_CPUS_ON_NODE))}
if [ "$megabytes" -gt 1 ]; then set -- "$@" --resource "mem_gb=$((megabytes * 10000 / 1024))e-4"; fi
