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

# The server's build, and the checksum of the file as it is now.
stamp_of() {
    [ -x "$1" ] && sum=$(cksum <"$1") && echo "$stamp $sum"
}

# The stamp comes last, so a copy is made again if it broke off or has been damaged since.
copy_binary() {
    found=$(stamp_of "$dir/scalebox") && [ "$found" = "$(cat "$dir/stamp" 2>/dev/null)" ] && return
    cat >"$dir/new" && [ "$(wc -c <"$dir/new")" -eq "$size" ] && chmod 700 "$dir/new" &&
        "$dir/new" --version >/dev/null && mv -f "$dir/new" "$dir/scalebox" && stamp_of "$dir/scalebox" >"$dir/stamp"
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
