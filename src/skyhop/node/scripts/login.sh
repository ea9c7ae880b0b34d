#!/bin/sh
# Lives for as long as one user's connection. It holds off autostop, runs SFTP's requests, and hangs up on
# the connection's programs when it ends, even if that is because the server died.
# shellcheck disable=SC2154

cd "$root" || exit 1
read -r home <ready || exit 1
visit=$root/tmp/ssh.$me

# Prints the processes of leader $1's group or session, but for those that ignore HUP as nohup's do.
session_members() {
    for path in /proc/[0-9]*; do
        read -r stat <"$path/stat" || continue
        # shellcheck disable=SC2086
        set -- "$1" ${stat##*) }
        [ "$2" != Z ] || continue
        [ "${path#/proc/}" = "$1" ] || [ "$4" = "$1" ] || [ "$5" = "$1" ] || continue
        [ $((${32:-0} % 2)) = 1 ] || echo "${path#/proc/}"
    done
} 2>/dev/null

# hang_up FOLDER. Without its folder, a program that has yet to start never will.
# shellcheck disable=SC2046
hang_up() {
    mv "$1" "$1.gone" || return 0
    leader=
    read -r leader <"$1.gone/pid"
    rm -rf "$1.gone"
    [ -n "$leader" ] || return 0
    kill -HUP "-$leader" "$leader" $(session_members "$leader")
    (
        trap '' HUP
        for pause in 0.05 0.25 0.7 1; do
            sleep "$pause" || sleep 1
            [ -n "$(session_members "$leader")" ] || exit
        done
        kill -KILL $(session_members "$leader")
    ) &
} </dev/null >/dev/null 2>&1

# signal FOLDER NAME
signal() {
    for pause in 0.05 0.25 1; do [ -s "$1/pid" ] || sleep "$pause"; done
    read -r leader <"$1/pid" && { kill "-$2" "-$leader" || kill "-$2" "$leader"; }
}

clean_up() {
    trap '' HUP PIPE TERM
    for folder in "$visit"/*; do hang_up "$folder"; done
    rm -rf "$visit" "$root/holds/ssh.$$" "$root/tmp/request.$$"
    [ ! -p "$root/wake" ] || echo 1<>"$root/wake"
}

# describe [-L] PATH...: a line for each, which ends with the path and a slash.
if stat -c %s / >/dev/null 2>&1; then
    describe() { stat -c '%f %s %u %g %X %Y %h %n/' "$@"; }
else
    describe() { stat -f '%Xp %z %u %g %a %m %l %N/' "$@"; }
fi

while kill -0 $$ && printf '\006\n' >&4; do sleep 5 4>&-; done 4>&2 >/dev/null 2>&1 &
heartbeat=$!
trap 'kill "$heartbeat" 2>/dev/null; clean_up' EXIT
trap exit HUP PIPE TERM
mkdir -m 700 "$visit" || exit 1
: >"holds/ssh.$$"
echo 1<>wake
printf '\n%s - %s\n' "$me" "$home"
while IFS= read -r request; do eval "$request"; done
