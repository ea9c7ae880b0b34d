#!/bin/sh
# What a node has for buckets, as NAME=VALUE lines. $own_rclone names skyhop's, and is empty if none is needed.
# shellcheck disable=SC2154

{ read -r _; IFS= read -r own_home; } <ready
platform=$(uname -sm | tr ' ' -)
printf '%s\n' "root=$root" "home=$home" "cache=$own_home/.cache/skyhop" "platform=$platform"
if [ -n "$own_rclone" ]; then
    for rclone in "$(command -v rclone)" "$own_home/.local/bin/rclone" "$own_home/bin/rclone" \
        "$own_home/.cache/skyhop/$own_rclone-$platform" "$root/buckets/$own_rclone-$platform"; do
        [ -x "$rclone" ] || continue
        # Before 1.62, it lacks some of the ways to log in.
        case $("$rclone" version 2>/dev/null) in
            'rclone v1.6'[2-9]* | 'rclone v1.'[7-9][0-9]* | 'rclone v1.'[1-9][0-9][0-9]* | 'rclone v'[2-9]*)
                printf '%s\n' "rclone=$rclone"
                break
                ;;
        esac
    done
fi
for slot in buckets/slot.*; do
    [ ! -e "$slot" ] || { IFS= read -r place <"$slot" && printf '%s\n' "${slot#*/}=$place"; }
done
[ ! -c /dev/fuse ] || echo fuse=yes
! { command -v fusermount3 || command -v fusermount; } >/dev/null || echo fusermount=yes
! grep -q 'buckets serve' supervisor.sh || echo hooks=yes
for path in "${SSL_CERT_FILE:-}" /etc/ssl/certs/ca-certificates.crt /etc/pki/tls/certs/ca-bundle.crt /etc/ssl/cert.pem \
    /etc/ssl/ca-bundle.pem; do
    [ ! -s "$path" ] || echo certificates=yes
done
[ -z "${AWS_WEB_IDENTITY_TOKEN_FILE:-}${AWS_CONTAINER_CREDENTIALS_FULL_URI:-}${AWS_CONTAINER_CREDENTIALS_RELATIVE_URI:-}" ] ||
    echo identity.s3=yes
[ -z "${AZURE_FEDERATED_TOKEN_FILE:-}" ] || echo identity.azure=yes
