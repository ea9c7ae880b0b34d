#!/bin/sh
# A node's last report. It runs in the node's folder, after unsent.sh, with the root of a container in $inside.
# shellcheck disable=SC2094,SC2154,SC2317,SC2329

# Only as bytes, under names of our own making: a link in the container must not lead to the host's files.
fetch() { "$engine" cp "$name:$inside/$1" - | tar -xOf -; }

fetch_unsent() {
    mkdir -p "fetched.$$" && cd "fetched.$$" || return
    for key in $("$engine" cp "$name:$inside/unsent" - | tar -tf - | sed -n 's|^unsent/\([a-z0-9][a-z0-9.]*\)$|\1|p'); do
        mkdir -p unsent "jobs/$key" && : >"unsent/$key"
        for phase in setup run; do
            fetch "jobs/$key/$phase.log" >"jobs/$key/$phase.log"
            fetch "jobs/$key/$phase.pid" | tr -cd '0-9\n' >"jobs/$key/$phase.pid"
        done
    done
}

[ -f node/journal ] || cat report
echo
if read -r engine name <container; then
    grep -q '^skyhop1 node [0-9]* retired' report || print_from_files fetch_unsent
    rm -rf "fetched.$$"
    fetch journal
fi
[ -d node ] || exit 0
print_from_files cd ./node
cat node/journal
exit 0
