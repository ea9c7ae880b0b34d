#!/bin/sh
# Gives a job's script its shell and environment. Arguments: the phase, and the image's own PATH.
# shellcheck disable=SC1090,SC1091,SC3044

# Interactive, because most .bashrc files return early otherwise. Its complaint about the terminal is hidden.
if [ $# = 2 ] && command -v bash >/dev/null; then
    exec bash --norc --noediting +H -i "$0" "$@" bash 9>&2 2>/dev/null
fi
[ $# = 2 ] || exec 2>&9 9>&-
# Job control would give each command a process group of its own, out of reach of the job's signals.
set +m

skyhop_phase=$1 skyhop_root=${SKYHOP_JOB%/jobs/*}
{ read -r skyhop_home; read -r skyhop_image_home; read -r skyhop_devices; } <"$skyhop_root/ready"
PATH=$2:$skyhop_root/bin
set --

trap 'echo "skyhop: .bashrc ended the shell before the script could run. Remove its exit." >&2; exit 1' EXIT
if [ -n "${BASH_VERSION:-}" ]; then
    # `exec zsh` in a .bashrc must not replace the job.
    eval 'exec() { :; }'
    [ ! -r /etc/bash.bashrc ] || . /etc/bash.bashrc
fi
export HOME="$skyhop_image_home"
[ ! -r "$HOME/.bashrc" ] || command . "$HOME/.bashrc"
if [ "$skyhop_home" != "$skyhop_image_home" ]; then
    export HOME="$skyhop_home"
    [ ! -r "$HOME/.bashrc" ] || command . "$HOME/.bashrc"
fi
[ -z "${BASH_VERSION:-}" ] || unset -f exec
trap - EXIT

# A conda that is only on PATH cannot activate.
skyhop_conda=
! command -v conda >/dev/null || skyhop_conda=$(command -v conda)
case $skyhop_conda in /*) skyhop_conda=${skyhop_conda%/*/*}/etc/profile.d/conda.sh ;; *) skyhop_conda= ;; esac
[ ! -r "$skyhop_conda" ] || . "$skyhop_conda"

if [ "$skyhop_phase" = run ] && [ -e "$SKYHOP_JOB/devices" ]; then
    read -r _ CUDA_VISIBLE_DEVICES <"$SKYHOP_JOB/devices"
else
    CUDA_VISIBLE_DEVICES=
    for skyhop_device in $skyhop_devices; do
        CUDA_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES:+$CUDA_VISIBLE_DEVICES,}$skyhop_device
    done
fi
export CUDA_VISIBLE_DEVICES PYTHONUNBUFFERED=1

[ -d "$HOME/sky_workdir" ] || mkdir -p "$HOME/sky_workdir"
cd "$HOME/sky_workdir" || exit 1
. "$SKYHOP_JOB/env"
. "$SKYHOP_JOB/$skyhop_phase.env"
unset HISTFILE skyhop_root skyhop_home skyhop_image_home skyhop_devices skyhop_device skyhop_conda
# An interactive shell ignores TERM. This one leaves, once the command that it is running has.
trap 'exit 143' TERM
[ ! -e "$SKYHOP_JOB/stopping" ] || exit 143
. "$SKYHOP_JOB/$skyhop_phase.sh"
