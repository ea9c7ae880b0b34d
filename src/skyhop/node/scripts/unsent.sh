#!/bin/sh
# Goes before supervisor.sh, and before a script that reports for a supervisor that has ended.

# Prints the output that the server has not copied, as report.py reads it: each log's last 64 MiB at most,
# or as many bytes as $1 says.
# It runs in the node's folder, and tells each log's size to `record`.
print_unsent() {
    printed=0
    for path in unsent/*; do
        key=${path#*/}
        for phase in setup run; do
            log=jobs/$key/$phase.log
            [ -f "$log" ] || continue
            size=$(($(wc -c <"$log"))) offset=0 pid=0
            [ ! -s "$log.sent" ] || read -r offset <"$log.sent"
            # A log that is shorter than what was copied has been truncated.
            [ "$offset" -le "$size" ] && [ "$offset" -ge 1024 ] && offset=$((offset - 1024)) || offset=0
            [ $((size - offset)) -le "${1:-67108864}" ] || offset=$((size - ${1:-67108864}))
            printed=$((printed + size - offset))
            read -r pid <"jobs/$key/$phase.pid"
            record "$key" size "$phase" "$size"
            block=$((offset / 4096))
            while [ $((block * 4096)) -lt "$size" ]; do
                echo "skyhop1-log $key $phase $((block * 4096)) ${pid:-0} $size"
                dd if="$log" bs=4096 skip="$block" count=128 2>/dev/null | base64
                block=$((block + 128))
            done
        done
    done
}

# For stdout, of which a back end keeps only the end: 10 MiB on Kubernetes. So after a large backlog, every log's last
# lines are printed again, in about 2 MiB together.
print_unsent_with_ends() {
    print_unsent
    [ "$printed" -gt 1048576 ] || return 0
    set -- unsent/*
    [ $# = 1 ] || print_unsent $((2097152 / $# > 1024 ? 2097152 / $# : 1024))
}

# print_from_files COMMAND...: for a node that has ended and left its files. They hold more than its report does,
# and are all there is if the supervisor was killed. COMMAND changes to the node's folder, or to a copy of it.
print_from_files() (
    record() { :; }
    "$@" && print_unsent 1073741824
)
