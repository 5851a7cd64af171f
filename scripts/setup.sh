#!/bin/sh
# Installs what the demo, the tests and the benchmark need on Debian 12 or Ubuntu 24.04 and later.
set -eu
cd "$(dirname "$0")/.."

sudo=
[ "$(id -u)" = 0 ] || sudo=sudo
install="$sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends"

$sudo apt-get update -qq
# shellcheck disable=SC2086
$install attr bubblewrap ca-certificates curl debian-archive-keyring debootstrap fuse3 gcc git iproute2 libc6-dev make \
    openssl pigz procps python3-venv shellcheck skopeo squashfs-tools squashfuse strace umoci zstd >/dev/null

# The tests start their own servers, so these packages must not start theirs.
servers="docker-registry munge prometheus slurm-client slurmctld slurmd"
if [ "${1:-}" = --servers ]; then
    if [ ! -e /usr/sbin/policy-rc.d ]; then
        printf '#!/bin/sh\nexit 101\n' | $sudo install -m 755 /dev/stdin /usr/sbin/policy-rc.d
        trap '$sudo rm /usr/sbin/policy-rc.d' EXIT
    fi
    # shellcheck disable=SC2086
    $install $servers >/dev/null
fi

# The system's Python, which the tests' other users can run too.
[ -x .venv/bin/python ] || /usr/bin/python3 -m venv .venv
.venv/bin/python -m pip install --quiet --editable '.[dev]'
.venv/bin/python -m scripts.debian
