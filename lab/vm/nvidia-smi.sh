#!/bin/sh
# As much of it as ECC needs. boot.sh brings a pending mode into effect.
[ -e /etc/ecc ] || exit 9
case $* in
    '-e 0') echo Disabled >/etc/ecc.pending ;;
    '--query-gpu=ecc.mode.current --format=csv,noheader') cat /etc/ecc ;;
    *) echo 'This is the lab, which has no GPU.' >&2 && exit 2 ;;
esac
