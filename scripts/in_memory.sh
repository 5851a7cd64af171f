#!/bin/sh
# Runs a command with a tmpfs of its own as TMPDIR, on a machine that allows it.
# The tests make images that live for seconds, and on a disk that is gigabytes of writes a minute.
#
#   in_memory.sh COMMAND [ARGUMENT...]
#
# The command also gets its own PID namespace. So however it ends, it leaves no process, and with
# the last process go the mounts and the tmpfs.
set -eu

SIZE_GIB=4
NEEDED_GIB=8 # for the tmpfs and the tests' processes

has_room() {
    available_kib=$(awk '$1 == "MemAvailable:" { print $2 }' /proc/meminfo)
    [ "$available_kib" -gt $((NEEDED_GIB * 1024 * 1024)) ]
}

# An overlay's upper directory needs user xattrs, which tmpfs has from Linux 6.6.
tmpfs_has_xattrs() {
    printf '6.6\n%s\n' "$(uname -r)" | sort --check=quiet --version-sort
}

if [ "$(id -u)" != 0 ] || ! has_room || ! tmpfs_has_xattrs; then
    echo "temporary files go to disk: a tmpfs needs root, $NEEDED_GIB GiB free and Linux 6.6" >&2
    exec "$@"
fi

directory=$(mktemp -d)
trap 'rmdir "$directory"' EXIT
trap 'exit 130' INT

# /dev/shm would not do, because a container has its own /dev.
# The shell stays as the namespace's first process, which must reap the orphans.
# shellcheck disable=SC2016
TMPDIR=$directory unshare --pid --fork --kill-child --mount-proc sh -ec '
    mount -t tmpfs -o "mode=1777,size=$0" tests "$TMPDIR"
    "$@"
    exit
' "${SIZE_GIB}G" "$@"
