#!/bin/sh
# Copies a bucket or a URL with rclone. It follows bucket_mounter.sh, and what buckets.py sets: $root, $rclone,
# $place, $is_file, $is_folder, $link, $certificates and $settings. If the server goes, rclone ends at its next report.
# shellcheck disable=SC2154

exec 2>&1
[ -n "$is_file" ] && folder=${place%/*}/ || folder=$place
[ -z "$is_file" ] || [ ! -d "$place" ] || rmdir "$place" || exit 81
if [ -n "$is_file" ] && [ -e "$place" ]; then
    true >>"$place" || exit 82
elif [ -n "$is_file$is_folder" ]; then
    { mkdir -p "$folder" && true >"$folder/.skyhop.$$" && rm "$folder/.skyhop.$$"; } || exit 82
fi

# Some back ends let a process live on when its connection breaks, and two must not write one file.
for each in "$root"/tmp/copy.*/pid; do
    [ ! -e "$each" ] || ! read -r pid <"$each" || ! grep -qsF "${each%/*}/config" "/proc/$pid/environ" || kill "$pid"
done
own=$root/tmp/copy.$$
mkdir -m 700 "$own" || exit 1
trap 'rm -rf "$own"' EXIT
printf %s "$settings" >"$own/request"
(
    configure "$own/request" "$own/config"
    [ -z "$certificates" ] || { printf %s "$certificates" >"$own/ca"; export SSL_CERT_FILE="$own/ca"; }
    # As variables, which an rclone that lacks them ignores. A file may be a mount point, and cannot be replaced.
    export RCLONE_USE_SERVER_MODTIME=true RCLONE_TRANSFERS=16 RCLONE_CONTIMEOUT=10s RCLONE_INPLACE="${is_file:-false}"
    export RCLONE_RETRIES=2 RCLONE_LOW_LEVEL_RETRIES=4 RCLONE_STATS=10s RCLONE_STATS_ONE_LINE=true RCLONE_STATS_LOG_LEVEL=NOTICE
    if [ -n "$link" ]; then
        # As it is stored, which is also what a copy through the server gives.
        export RCLONE_NO_GZIP_ENCODING=true
        exec "$rclone" copyurl -- "$link" "$place"
    fi
    exec "$rclone" copyto -- "$remote" "$place"
) </dev/null &
echo $! >"$own/pid"
wait $! || exit 85
[ -e "$place" ] || [ -n "$is_folder" ] || exit 86
exit 0
