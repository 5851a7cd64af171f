#!/bin/bash
#SBATCH --job-name=test
#SBATCH --gpus=1
#SBATCH --time=60
#
# Submit it from a directory that holds prologue.sh, and your own install.sh for the day that fatsqsh is missing:
#
#   export FATSQSH_BASE=... FATSQSH_TARBALL=https://... FATSQSH_CACHE_DIR=/scratch/fat
#   sbatch example.sbatch python3 -m pytest /opt/src/App/tests
set -euo pipefail

# shellcheck source=scripts/slurm/prologue.sh
. ./prologue.sh

# A tarball that is a path, not a URL, needs a mount too.
# shellcheck disable=SC2016 # the container's shell expands these
srun --container-image="$FATSQSH_IMAGE" --container-env=SKIP_INSTALL --container-mounts="$PWD:/ci" \
    --container-writable --container-remap-root --kill-on-bad-exit=1 --export=ALL \
    /bin/sh -c 'eval "${FATSQSH_SCRIPT:-. /ci/install.sh}" && exec "$@"' job "$@"
