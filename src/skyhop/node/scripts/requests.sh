#!/bin/sh
# Goes before session.sh and login.sh, which take the same requests: a line on stdin that calls one of these.
# A reply ends with the request's token on stdout.
# shellcheck disable=SC2034

root=$1 me=$2
# For requests, which cannot hold a newline of their own.
nl='
'
export LC_ALL=C PATH="$PATH:/usr/bin:/bin"

# run TOKEN SCRIPT
run() {
    (eval "$2") </dev/null 2>&1
    printf '\n%s %s\n' "$1" $?
}

# feed TOKEN SCRIPT SIZE. `head` may read ahead, so the server sends nothing more until the reply.
feed() {
    # The server cannot renew its hold meanwhile, however long this takes.
    [ ! -e "holds/busy.$$" ] || : >"holds/busy.$$"
    head -c "$3" | {
        (eval "$2") 2>&1
        code=$?
        cat >/dev/null
        exit $code
    }
    printf '\n%s %s\n' "$1" $?
}
