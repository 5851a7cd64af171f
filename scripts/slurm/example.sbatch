#!/bin/bash
#SBATCH --job-name=test
#SBATCH --gpus=1
#SBATCH --time=60
#
# Submit it from a directory that holds prologue.sh, and your own install.sh for the day that the cache fails:
#
#   export FATSQSH_BASE=... FATSQSH_TARBALL=https://... FATSQSH_CACHE_DIR=/scratch/fat
#   sbatch example.sbatch python3 -m pytest /opt/src/App/tests
set -euo pipefail

# shellcheck source=scripts/slurm/prologue.sh
. ./prologue.sh

# An install needs a root on disk. pyxis unpacks, rather than mounts, a container that is to be saved.
# With these options of mksquashfs, nothing is saved in the end.
srun=(srun)
pyxis=$(grep -Rhs '^[^#]*spank_pyxis' "$(dirname "${SLURM_CONF:-/etc/slurm/slurm.conf}")"/plugstack.conf* || :)
if [[ $SKIP_INSTALL == 0 && $FATSQSH_IMAGE == /* && (-z $pyxis || $pyxis == *use_squashfuse=[1ty]*) ]]; then
    srun=(env ENROOT_SQUASH_OPTIONS=-help srun --container-save=/proc/nothing-is-saved)
fi

# The mount is relative, because Enroot may misread a path with a space.
# shellcheck disable=SC2016 # the container's shell expands these
"${srun[@]}" --container-image="$FATSQSH_IMAGE" --container-env=SKIP_INSTALL --container-mounts=./:/ci \
    --container-writable --container-remap-root --kill-on-bad-exit=1 --export=ALL \
    /bin/sh -ec '
        [ "$SKIP_INSTALL" = 1 ] || /ci/install.sh
        [ "$SKIP_INSTALL" = 0 ] || eval "$FATSQSH_SCRIPT"
        exec "$@"' job "$@"
