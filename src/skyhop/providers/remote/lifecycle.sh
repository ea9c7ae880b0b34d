#!/bin/sh
# Starts, stops and removes nodes. It follows state.sh.
# shellcheck disable=SC2154

# A broken connection must not leave a step half done.
trap : HUP PIPE

# The kernel frees it with this shell. The file is checked because `tidy` may have removed it meanwhile.
# shellcheck disable=SC3013
lock() {
    for _ in 1 2 3 4 5; do
        { mkdir -p "$base" && chmod 700 "$base" && command exec 8>>"$base/lock"; } || continue
        flock 8 || exit 1
        [ ! "$base/lock" -ef /proc/self/fd/8 ] || return 0
    done
    exit 1
}

# claim CPUS MEMORY COUNT DEVICE...: sets $given to the first COUNT free devices, or says what is short.
claim() {
    free_cpus=$all_cpus free_memory=$all_memory taken=, given=
    for path in "$base"/*/; do
        { look "${path%/}" && [ -n "$live" ]; } || continue
        free_cpus=$((free_cpus - cpus)) free_memory=$((free_memory - memory)) taken=$taken$devices,
    done
    [ "$1" -le "$free_cpus" ] || { echo CPUs; return 1; }
    [ "$2" -le "$free_memory" ] || { echo memory; return 1; }
    left=$3
    shift 3
    for device; do
        case $taken in *",$device,"*) continue ;; esac
        [ "$left" = 0 ] || given=${given:+$given,}$device left=$((left - 1))
    done
    [ "$left" = 0 ] || { echo GPUs; return 1; }
}

# raise NODE UID new|again CPUS MEMORY COUNT DEVICE...: `again` also starts one that has ended.
# shellcheck disable=SC2046
raise() {
    dir=$base/$1 new_uid=$2
    lock
    if look "$dir"; then
        { [ -z "$live" ] && [ "$3" = again ]; } || return 0
        # A container keeps the devices that it was made with.
        [ ! -e "$dir/container" ] || set -- "$1" "$2" "$3" "$4" "$5" "$6" $(echo "$devices" | tr , ' ')
    fi
    shift 3
    claim "$@" || exit 3
    mkdir -p "$dir/home" && cd "$dir" || exit 1
    rm -f up reason failure ended node/ready
    { printf %s "$keeper_script" >keeper.sh && echo "$1 $2 ${given:--}" >claim.part && mv claim.part claim; } || exit 1
    [ -n "$contained" ] || : >up
    # The keeper removes it as soon as it has the image.
    [ -z "$credentials" ] || (umask 077 && mkdir -p login && printf %s "$credentials" >login/config.json) || exit 1
    setsid sh "$dir/keeper.sh" "$dir" "$given" </dev/null >report 2>&1 8>&- &
    find_start $! || started=0
    echo "$new_uid $boot_id $! $started" >run.part && mv run.part run
}

# engine_does FOLDER WORD...: to the node's container, unless there is none.
engine_does() {
    [ -e "$1/container" ] || return 0
    read -r engine container <"$1/container"
    shift
    said=$("$engine" "$@" "$container" 2>&1) || case $said in
        *[Nn]"o such container"* | *"no container with"*) ;;
        *) echo "$said" >&2; return 1 ;;
    esac
}

# halt FOLDER
halt() {
    if look "$1" && [ -n "$live" ]; then
        { [ -e "$1/container" ] && [ -e "$1/up" ] && engine_does "$1" stop -t "$grace"; } || kill "$keeper"
        read -r uptime _ </proc/uptime
        deadline=$((${uptime%.*} + grace))
        while look "$1" && [ -n "$live" ]; do
            read -r uptime _ </proc/uptime
            [ "${uptime%.*}" -le "$deadline" ] || kill -KILL "-$keeper"
            sleep 0.02 || sleep 1
        done
    fi 2>/dev/null
    sweep "$1"
}

stop() {
    [ -d "$base/$1" ] || return 0
    halt "$base/$1"
    engine_does "$base/$1" stop -t 1 && : >"$base/$1/ended"
}

remove_one() {
    halt "$1"
    engine_does "$1" rm -f -v || return 1
    # Jobs leave read-only folders, such as Go's module cache. `run` goes last, so that a failure stays listed.
    rm -rf "${1:?}/home" "$1/node" 2>/dev/null || chmod -R u+rwX "$1" 2>/dev/null
    rm -rf "${1:?}/home" "$1/node" && rm -rf "$1"
}

# remove FOLDER...
remove() {
    [ -d "$base" ] || return 0
    # A start that is under way ends first.
    lock
    exec 8>&-
    removers='' code=0
    for folder; do
        [ ! -d "$folder" ] || { remove_one "$folder" & removers="$removers $!"; }
    done
    for remover in $removers; do wait "$remover" || code=1; done
    tidy
    return "$code"
}

# With its last node, skyhop's folder goes too.
tidy() {
    lock
    set -- "$base"/*/
    [ -d "$1" ] || rm -f "$base/lock"
    exec 8>&-
    rmdir "$base" "${base%/*}" 2>/dev/null
}
