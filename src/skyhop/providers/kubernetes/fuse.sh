#!/bin/sh
# The DaemonSet: a mounter for each pod of this machine that has the volume $1. It follows bucket_mounter.sh.
#
# A pod can put anything in its volume, so nothing in there is ever opened. The volume is covered with a read-only
# file system made here, which is the exchange. Mounts are made on a private twin of it, and reach the pod by
# propagation. The cover also keeps the kubelet, which empties a plain volume, from emptying a bucket.
#
# Any change but to a comment, even a new name, replaces the mounter on every node. Raise REVISION in fuse.py with it.
# shellcheck disable=SC2034,SC2154,SC3045

volume=$1 pods=/pods work=/run/skyhop draining=''
umask 077

# Sets $started, which tells a process from a later one with its id.
# shellcheck disable=SC2086
find_start() { read -r stat <"/proc/$1/stat" && set -- ${stat##*) } && [ "$1" != Z ] && started=${20}; }

pod_processes() { grep -ls "pod$pattern" /proc/[0-9]*/cgroup | cut -d / -f 3; }

# In the pod's network: it reaches what the pod may reach, and a metadata server takes it for the pod.
# shellcheck disable=SC2329,SC2093
run_rclone() {
    for pid in $(pod_processes); do
        # A runtime's own helpers are in the pod's cgroup too.
        { [ -d "/proc/$pid/root/.skyhop-buckets" ] && command exec 7<"/proc/$pid/ns/net"; } 2>/dev/null || continue
        grep -qs "pod$pattern" "/proc/$pid/cgroup" || continue
        export HOME="$own" RCLONE_ALLOW_OTHER=true
        exec nsenter -F -n/proc/self/fd/7 -- rclone "$@" 8<&-
    done
    echo 'The pod has no process.' >&2
    exit 1
}

unmount() { umount -l "$x/$1"; }

is_covered() { grep -F " $cover " /proc/self/mounts | tail -n 1 | grep -q '^skyhop-cover [^ ]* tmpfs ro,'; }

make_cover() {
    mount -t tmpfs -o size=64k,mode=755,nosuid,nodev,noexec skyhop-cover "$x" && mount --make-shared "$x" &&
        (cd "$x" && umask 022 && mkfifo -m 666 inbox && seq 0 31 | xargs mkdir status) && mount -o remount,ro "$x" &&
        mount --bind "$x" "$cover"
}

# From a mounter that was killed. Its mounts are dead, and their caches are kept.
adopt_cover() {
    mount --rbind "$cover" "$x" || return 1
    for slot in $(seq 0 31); do ! is_mounted || unmount "$slot"; done
    umount -l "$x/status"
    return 0
}

open_exchange() {
    mkdir -p "$x" "$scratch" && mount -t tmpfs -o size=16m,nr_inodes=4096,mode=700 skyhop-status "$scratch" || return 1
    mkdir -m 755 "$scratch/status"
    if is_covered; then adopt_cover; else make_cover; fi && command exec 8<>"$x/inbox" &&
        mount --bind "$scratch/status" "$x/status" && echo ready | publish ready
}

close_exchange() {
    stop_all
    exec 8<&-
    umount -l "$x/status"
    ! is_covered || umount -l "$cover"
    umount -l "$x" "$scratch"
    rmdir "$x" "$scratch" "$work/$uid"
}

pod_lives() {
    [ -n "$witness" ] && grep -q "pod$pattern" "/proc/$witness/cgroup" && return 0
    witness=$(pod_processes | sort -n | head -n 1)
    [ -n "$witness" ]
}

serve_pod() {
    cover=$1 x=$work/$uid/x scratch=$work/$uid/scratch witness='' misses=0 ending=gone
    # systemd's cgroups have underscores.
    pattern=$(echo "$uid" | sed 's/-/[-_]/g')
    until is_covered || pod_lives; do
        [ -d "$cover" ] || return 0
        nap 0.1
    done
    umask 022
    open_exchange || { echo "Cannot serve pod $uid" >&4; sleep 5; misses=99; }
    while [ "$misses" -lt 20 ]; do
        if IFS=' ' read -r -n 4096 -t 0.5 verb number word rest <&8; then
            obey "$verb" "$number" "$word" "$rest" || { ending=released; break; }
        elif pod_lives; then
            misses=0
        else
            # With some runtimes, a pod has no process between one container and the next.
            set -- "$keep"/[0-9]*
            if [ -e "$1" ]; then misses=99; else misses=$((misses + 1)); fi
        fi
    done
    close_exchange
    if [ "$ending" = released ] || ! pod_lives; then rm -rf "$keep"/[0-9]*; fi
    [ "$ending" = gone ] || echo released >"$keep/owner"
}

# A pod stays with the mounter that claimed it. A new version claims only the pods that come after.
is_taken() {
    [ -e "$keep/owner" ] || return 1
    read -r pid since <"$keep/owner" || return 0
    [ "$pid" = released ] || { find_start "$pid" && [ "$started" = "$since" ]; } || ! rm "$keep/owner"
}

take() {
    [ -d "$keep" ] || mkdir "$keep" || return
    read -r me _ </proc/self/stat
    find_start "$me"
    (set -C && echo "$me $started" >"$keep/owner") && serve_pod "$1"
}

exec 4>&2 2>/dev/null
mkdir -p "$work"
trap 'draining=yes' TERM
while [ -z "$draining" ]; do
    # The liveness probe removes it.
    : >"$work/alive"
    for path in "$pods"/*/volumes/kubernetes.io~empty-dir/"$volume"; do
        uid=${path#"$pods"/} uid=${uid%%/*} keep=$pods/$uid/$volume
        [ ! -d "$path" ] || is_taken || { take "$path" & }
    done
    nap 0.2
done
echo 'Leaving once the pods that have mounts here have ended' >&4
until wait; do :; done
