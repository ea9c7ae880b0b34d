#!/bin/sh
# The mounter as a process of the node's own user. It follows bucket_mounter.sh.
# Arguments: the node's folder for buckets, and the supervisor's process id.
# shellcheck disable=SC2034

base=$1 keep=$1/kept supervisor=$2
umask 077
# Slurm signals every process at once, and the last writes have yet to be saved.
trap : TERM HUP

# shellcheck disable=SC2329
run_rclone() {
    read -r rclone <"$base/rclone"
    exec "$rclone" "$@"
}

unmount() { fusermount3 -uz "$x/$1" || fusermount -uz "$x/$1"; }

# Never rm -r: if a mount were left, that would empty its bucket.
remove_exchange() {
    for path in "$x"/[0-9]*; do
        slot=${path##*/}
        ! is_mounted || unmount "$slot"
        rmdir "$path"
    done
    rm -f "$x/inbox" "$x/status"/* "$x"/*.* "$x/answer"
    rmdir "$x/status" "$x"
}

if x=$(readlink "$base/x"); then remove_exchange; fi
rm -f "$base/x"
# Outside the node's folder and its TMPDIR, which are removed with all that is in them.
x=$(mktemp -d /tmp/.skyhop-buckets.XXXXXXXX) && x=$(cd -P "$x" && pwd) || exit 1
scratch=$x
mkdir -p "$keep" "$x/status" && mkfifo "$x/inbox" || exit 1
exec 8<>"$x/inbox"
: >"$x/status/ready"
ln -s "$x" "$base/x"
(trap '' TERM; while sleep 1; kill -0 $$; do kill -0 "$supervisor" || echo 'quit 0'; done) >&8 &
watcher=$!

while :; do
    IFS=' ' read -r verb number word rest <&8 || continue
    obey "$verb" "$number" "$word" "$rest" || break
done
kill -KILL "$watcher"
stop_all
remove_exchange
