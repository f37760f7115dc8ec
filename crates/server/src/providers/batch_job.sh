#!/bin/sh
# One agent for the life of a batch job. The server and the provider's prologue set the variables and "$@". The token
# comes in the environment.
# shellcheck disable=SC2154

# The script opens its own log: sbatch's --output reads % and \ in a path, and fails the job on a node that lacks the
# directory.
if [ -w "$log_dir" ]; then exec 2>"$log_dir/$job_id.log"; fi
# The directory of a log-in on the server's machine is not on the node. Without the variable, Podman finds another.
if [ "$XDG_RUNTIME_DIR" = "$servers_runtime_dir" ]; then unset XDG_RUNTIME_DIR DBUS_SESSION_BUS_ADDRESS; fi
parent=${scratch_dir:-${TMPDIR:-/tmp}}
# A job holds a lock on this file of its directory. It names the machine, since a lock on a shared disk may not reach
# the others.
lock=job-on-$(uname -n)

# The lock goes last, so that the next job finishes a removal that was cut short.
remove() {
    chmod -R u+rwX "$1"
    find "$1" -mindepth 1 -maxdepth 1 ! -name "$lock" -exec rm -rf {} + && rm -rf "$1"
}

# Whether the directory is this user's, and both its job's shell and its agent have ended on this machine.
is_dead() {
    [ -f "$1/$lock" ] && [ -n "$(find "$1" -prune -type d -user "$(id -u)")" ] && flock -n "$1/$lock" true &&
        { [ ! -e "$1/agent/lock" ] || flock -n "$1/agent/lock" true; }
}

# This comes first, as the disk may be too full for anything else.
for dir in "$parent"/scalebox-job-*; do
    if is_dead "$dir"; then remove "$dir"; fi
done

mkdir -p "$parent" && SCALEBOX_HOME=$(mktemp -d "$parent/scalebox-job-XXXXXX") || exit
export SCALEBOX_HOME
exec 9>"$SCALEBOX_HOME/new-lock"
flock 9 && mv "$SCALEBOX_HOME/new-lock" "$SCALEBOX_HOME/$lock"

# The batch system's signals reach the agent too. This shell stays to clear up after it.
trap : TERM INT HUP USR1 USR2
# shellcheck disable=SC2086 # Each word of $resources is an option.
"$binary" agent --name "$host" --cluster "$cluster" --time-limit "$seconds" --leaves-when-forgotten "$@" $resources \
    --label "$job_label=$job_id" --label "$node_label=${node:-$(uname -n)}" 9>&-
status=$?
trap '' TERM INT HUP USR1 USR2
exec 9>&-
remove "$SCALEBOX_HOME"
exit "$status"
