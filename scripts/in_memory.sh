#!/bin/sh
# Runs a command with a tmpfs of its own as TMPDIR, on a machine that allows it.
# The tests make images that live for seconds, and on a disk that is about 2 GB of writes a minute.
#
#   in_memory.sh [--also DIRECTORY] COMMAND [ARGUMENT...]
#
# The command finds DIRECTORY empty, and what it writes there is in the same tmpfs.
set -eu

SIZE_GIB=12

also=
if [ "$1" = --also ]; then
    also=$2
    shift 2
fi

has_room() {
    available_kib=$(awk '$1 == "MemAvailable:" { print $2 }' /proc/meminfo)
    [ "$available_kib" -gt $((SIZE_GIB * 1024 * 1024)) ]
}

# An overlay's upper directory needs user xattrs, which tmpfs has from Linux 6.6.
tmpfs_has_xattrs() {
    printf '6.6\n%s\n' "$(uname -r)" | sort --check=quiet --version-sort
}

if [ "$(id -u)" != 0 ] || ! has_room || ! tmpfs_has_xattrs; then
    echo "temporary files go to disk: a tmpfs needs root, $SIZE_GIB GiB free and Linux 6.6" >&2
    exec "$@"
fi

directory=$(mktemp -d)
trap 'rmdir "$directory"' EXIT
trap 'exit 130' INT

# /dev/shm would not do, because a container has its own /dev. This mount ends with its namespace.
# shellcheck disable=SC2016
TMPDIR=$directory unshare --mount sh -ec '
    size=$1 also=$2 && shift 2
    mount -t tmpfs -o "mode=1777,size=$size" tests "$TMPDIR"
    if [ -n "$also" ]; then
        mkdir -p "$also" "$TMPDIR/also"
        mount --bind "$TMPDIR/also" "$also"
    fi
    exec "$@"
' sh "${SIZE_GIB}G" "$also" "$@"
