#!/bin/sh
# Installs what the demo, the tests and the benchmark need on Debian 12 or Ubuntu 24.04 and later.
# The Makefile calls it. It uses sudo and apt only where a package is missing.
#
#   setup.sh                  the tools and .venv
#   setup.sh --servers        those, and the servers that the tests start
#   setup.sh --servers-only   only the servers
set -eu
cd "$(dirname "$0")/.."

as_root() {
    if [ "$(id -u)" = 0 ]; then
        "$@"
    else
        sudo "$@"
    fi
}

# Prints those of the given packages that are not installed.
missing() {
    for package; do
        dpkg-query --show --showformat='${db:Status-Status}\n' "$package" 2>/dev/null |
            grep -qx installed || echo "$package"
    done
}

apt_install() {
    echo "installing $*" >&2
    as_root apt-get update -qq
    as_root env DEBIAN_FRONTEND=noninteractive \
        apt-get install -y -qq --no-install-recommends "$@" >/dev/null
}

install_tools() {
    packages=$(missing attr bubblewrap ca-certificates curl debian-archive-keyring debootstrap \
        fuse3 gcc git iproute2 libc6-dev make openssl pigz procps python3-venv shellcheck skopeo \
        squashfs-tools squashfuse strace umoci zstd)
    # shellcheck disable=SC2086
    [ -z "$packages" ] || apt_install $packages

    # The system's Python, which the tests' other users can run too.
    [ -x .venv/bin/python ] || /usr/bin/python3 -m venv .venv
    .venv/bin/python -m pip install --quiet --editable '.[dev]'
}

install_servers() {
    packages=$(missing docker-registry kmod libmpich-dev libpmix-dev mpich munge prometheus \
        slurm-client slurmctld slurmd user-mode-linux)
    [ -n "$packages" ] || return 0

    # The tests start their own servers, so these packages must not start theirs.
    if [ ! -e /usr/sbin/policy-rc.d ]; then
        printf '#!/bin/sh\nexit 101\n' | as_root install -m 755 /dev/stdin /usr/sbin/policy-rc.d
        trap 'as_root rm /usr/sbin/policy-rc.d' EXIT
    fi
    # shellcheck disable=SC2086
    apt_install $packages
}

case "${1:-}" in
    "")
        install_tools
        ;;
    --servers)
        install_tools
        install_servers
        ;;
    --servers-only)
        install_servers
        ;;
    *)
        echo "usage: $0 [--servers | --servers-only]" >&2
        exit 2
        ;;
esac
