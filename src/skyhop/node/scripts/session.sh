#!/bin/sh
# The shell that runs the server's scripts on a node. It comes with each connection, so only the files are a lasting contract.
# A change is a byte on stderr, as is the heartbeat, by which the server tells a slow script from a silent connection.
# shellcheck disable=SC2154

tries=0
until [ -e "$root/ready" ]; do
    [ $((tries += 1)) -le 500 ] || { echo "the supervisor is not running"; exit 1; }
    sleep 0.01 2>/dev/null || sleep 1
done
cd "$root" || exit 1
read -r home <ready

# Sets $now as the supervisor tells the time: one that has no clock file, or an empty one, asks `date`.
epoch=
[ ! -e clock ] || read -r epoch <clock
read_clock() { [ -n "$epoch" ] && read -r now _ </proc/uptime && now=$((epoch + ${now%.*})) || now=$(date +%s); }

# The newest session wins: an older one, whose server may be dead or paused, ends at its next request.
echo "$me" >session
: >"holds/session.$$"
[ ! -e poke ] || rm -f poke
mkfifo poke || exit 1
# shellcheck disable=SC2094
exec 4<>poke 5<poke
cat <&5 >&2 4>&- &
exec 5<&-
while kill -0 $$ && printf '\006\n' >&4; do sleep 5 4>&-; done >/dev/null 2>&1 &
heartbeat=$!
trap 'kill "$heartbeat" 2>/dev/null; rm -f "holds/session.$$" "holds/busy.$$" "holds/copy.$$" "tmp/request.$$"; echo 1<>wake' EXIT
# A session that went silent in the middle of a payload left a hold without an end.
for hold in holds/busy.*; do
    [ ! -e "$hold" ] || [ -s "$hold" ] || { read_clock; echo $((now + 240)) >"$hold"; }
done

command -v tar >/dev/null && tar=yes || tar=no
printf '\n%s %s %s\n' "$me" "$tar" "$home"
while IFS= read -r request; do
    read -r newest <session
    [ "$newest" = "$me" ] || exit 1
    eval "$request"
done
