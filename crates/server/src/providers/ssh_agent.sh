#!/bin/sh
# Starts or removes one host's agent. The server sets the variables, and sends its binary on standard input.
# shellcheck disable=SC2154
case $parent in
/*) dir=$parent/$directory ;;
*) dir=$HOME/${parent#\~}/$directory ;;
esac

is_alive() {
    pid=$(cat "$dir/pid" 2>/dev/null) && grep -qsF "$directory/scalebox" "/proc/$pid/cmdline"
}

# The stamp comes last, so that a copy which broke off is made again.
copy_binary() {
    [ "$(cat "$dir/stamp" 2>/dev/null)" = "$stamp" ] && [ -x "$dir/scalebox" ] && return
    cat >"$dir/new" && [ "$(wc -c <"$dir/new")" -eq "$size" ] && chmod 700 "$dir/new" &&
        "$dir/new" --version >/dev/null && mv -f "$dir/new" "$dir/scalebox" && echo "$stamp" >"$dir/stamp"
}

start() {
    echo "log tail: $(tail -n 3 "$dir/log" 2>/dev/null | cut -c 1-600)"
    is_alive && return
    (umask 077 && mkdir -p "$dir") || return
    copy_binary || { rm -f "$dir/new"; rmdir "$dir" 2>/dev/null; return 1; }
    SCALEBOX_HOME=$dir/home SCALEBOX_JOIN=$token \
        setsid "$dir/scalebox" agent --name "$host" --cluster "$cluster" </dev/null >"$dir/log" 2>&1 &
    echo $! >"$dir/pid"
}

# A second TERM tells the agent not to wait for its tasks.
remove() {
    for signal in TERM TERM KILL; do
        is_alive && kill -s "$signal" "$pid"
        waited=0
        while is_alive && [ $((waited += 1)) -le 200 ]; do sleep 0.1; done
    done
    chmod -R u+rwX "$dir" 2>/dev/null
    rm -rf "$dir"
}

if [ "$action" = start ]; then start; else remove; fi
