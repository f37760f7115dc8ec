# shellcheck shell=sh
# Helpers for module scripts: `source functions.sh`. All but parse_json also work in a POSIX shell.

# get_json_value JSON NAME: the value, or nothing.
get_json_value() {
    scalebox internal-json get "${1-}" "${2-}"
}

# get_header JSON NAME: the header, else the variable of that name in upper case.
get_header() (
    _value=$(get_json_value "${1-}" "${2-}") || exit
    case ${2-} in
    '' | [0-9]* | *[!A-Za-z0-9_]*) ;;
    *) [ -n "$_value" ] || eval "_value=\${$(scalebox internal-json upper "$2")-}" ;;
    esac
    printf '%s\n' "$_value"
)

# parse_json JSON ARRAY: fills bash's associative array of that name with the object's members.
parse_json() {
    case ${2-} in
    '' | [0-9]* | *[!A-Za-z0-9_]*)
        echo "parse_json: '${2-}' is not the name of an array" >&2
        return 1
        ;;
    esac
    _sb_array=$2
    _sb_pairs=$(scalebox internal-json pairs "$1") || return
    # shellcheck disable=SC3044
    case $(declare -p "$_sb_array" 2>/dev/null) in
    'declare -A'*) ;;
    *) unset "$_sb_array" && declare -gA "$_sb_array" || return ;;
    esac
    eval "set -- $_sb_pairs"
    while [ $# -gt 0 ]; do
        eval "${_sb_array}[\$1]=\$2"
        shift 2
    done
}

# get_host_path PATH: where this script finds a path of the host. A relative one is under the cluster's data root.
get_host_path() {
    case ${SCALEBOX_IN_CONTAINER:-no}:${1-} in
    no:/* | *:/tmp | *:/tmp/* | *:/dev/shm | *:/dev/shm/*) printf '%s\n' "$1" ;;
    *:/cluster_data_root | *:/cluster_data_root/* | *:/local_data_root | *:/local_data_root/*) printf '%s\n' "$1" ;;
    no:*) printf '%s\n' "${CLUSTER_DATA_ROOT-}/${1-}" ;;
    *:/*) if [ -d /local_data_root ]; then printf '%s\n' "/local_data_root$1"; else printf '%s\n' "$1"; fi ;;
    *) printf '%s\n' "/cluster_data_root/${1-}" ;;
    esac
}

# _sb_ssh PART HEADERS A B: A and B name the headers, else the variables, with a location and its jump hosts.
_sb_ssh() (
    _location=$(get_header "${2-}" "${3-}") && _jumps=$(get_header "${2-}" "${4-}") &&
        scalebox internal-path "$1" "$_location" "$_jumps"
)

# A strict POSIX shell cannot parse these names.
if [ -n "${BASH_VERSION-}" ] || (eval 'a::b() { :; }') 2>/dev/null; then
    eval '
        scalebox::json_val() { get_json_value "$@"; }
        scalebox::task_header() { get_header "$@"; }
        scalebox::json_parse() { parse_json "$@"; }
        scalebox::is_task_body() { [ "$(scalebox internal-json is-object "${1-}")" = false ]; }
        scalebox::append_to_file() { printf "%s\n" "${2-}" | scalebox internal-path append "${1-}"; }
        scalebox::get_local_ip() { printf "%s\n" "${LOCAL_IP-}"; }
        scalebox::get_slot_seq() { printf "%s\n" "${SLOT_SEQ-}"; }
        path::host_path() { get_host_path "$@"; }
        path::size() { scalebox internal-path size "${1-}"; }
        path::is_dir() { [ -d "${1-}" ]; }
        url::mode() { scalebox internal-path mode "${1-}"; }
        url::data_root() { scalebox internal-path data_root "${1-}"; }
        url::host() { scalebox internal-path host "${1-}"; }
        url::ssh_host() { scalebox internal-path ssh_host "${1-}"; }
        url::to_ssh_conn() { scalebox internal-path to_ssh_conn "${1-}"; }
        url::ssh_option() { _sb_ssh ssh_option "$@"; }
        url::ssh_cmd() { _sb_ssh ssh_cmd "$@"; }'
fi
