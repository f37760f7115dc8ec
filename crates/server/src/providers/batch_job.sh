#!/bin/sh
# One agent for the life of a batch job. The server and the provider's prologue set the variables and "$@". The token
# comes in the environment.
# shellcheck disable=SC2154

# The script opens its own log: sbatch's --output reads % and \ in a path, and fails the job on a node that lacks the
# directory.
if [ -w "$log_dir" ]; then exec 2>"$log_dir/$job_id.log"; fi
SCALEBOX_HOME=$(mktemp -d "${TMPDIR:-/tmp}/scalebox-job-XXXXXX") || exit
export SCALEBOX_HOME

# The batch system's TERM reaches the agent too. This shell stays to clear up after it.
trap : TERM
"$binary" agent --name "$host" --cluster "$cluster" --time-limit "$seconds" --leaves-when-forgotten "$@" \
    --label "$job_label=$job_id" --label "$node_label=${node:-$(uname -n)}"
status=$?
trap '' TERM
chmod -R u+rwX "$SCALEBOX_HOME"
rm -rf "$SCALEBOX_HOME"
exit "$status"
