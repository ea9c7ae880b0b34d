#!/bin/bash
# Stands in for `source FILE [ARG...]` in a script that reads .bashrc itself, as after `conda init`.
#
# The script's shell is not interactive, so most .bashrc files would return at once. This reads one past that guard,
# and any other file as usual. It is a file and not a function, in which `declare` would make variables local.
# The backslashes avoid the alias. With `builtin` instead, `set -e` would end a script at `source FILE || true`.
# shellcheck disable=SC1001,SC1090,SC2016,SC2317,SC2329

skyhop_file=${1-}
shift
case $skyhop_file in
    --text) eval "set --; $1" ;;
    .bashrc | */.bashrc)
        # The usual guards ask whether $- has an i, or whether there is a prompt.
        skyhop_text=$(LC_ALL=C command sed 's/\$-\([ "]\)/${-}i\1/g' "$skyhop_file") || return
        PS1=${PS1:-'\$ '}
        # What follows the guard is not written for `set -eu`, and its `exec zsh` must not replace the script.
        skyhop_options=${-//[!eu]/}
        set +eu
        exec() { :; }
        # One level down, so that its `return` comes back here.
        \source "${BASH_SOURCE[0]}" --text "$skyhop_text" || :
        unset -f exec
        [ -z "$skyhop_options" ] || set "-$skyhop_options"
        ;;
    *) \source "$skyhop_file" "$@" ;;
esac
