#!/bin/sh
# srun's prolog. It does what its variables ask for, and then becomes the prolog whose place it took.

# Under `fatsqsh srun`: add the job to the cache's events, for `fatsqsh list --job`.
if [ -n "$FATSQSH_JOB_RECORD" ]; then
    printf %s "$FATSQSH_JOB_RECORD" | "$FATSQSH_JOB_RECORD_PYTHON" -P -m fatsqsh.launch.job_record
fi

# On a launcher's own line: copy its options for pyxis to the nodes, for `fatsqsh enter`.
# srun has them as variables, which Slurm keeps from the tasks.
pyxis_options() { env -0 | grep -z '^_SLURM_SPANK_OPTION_pyxis_'; }

copy_options() (
    file=$(mktemp) || exit
    trap 'rm "$file"' EXIT
    step=$SLURM_JOB_ID.$SLURM_STEP_ID
    pyxis_options >"$file" && sbcast --force --jobid="$step" "$file" "$FATSQSH_CARRIED_OWN_LINE.$step"
)

if [ -n "$FATSQSH_CARRIED_OWN_LINE" ] && pyxis_options >/dev/null && ! copy_options; then
    echo "fatsqsh: error: --container-* options did not reach the nodes; give them as PYXIS_CONTAINER_* variables" >&2
    kill "$PPID"  # srun ignores its prolog's status
    exit 1
fi

case $FATSQSH_CARRIED_PROLOG in
    "" | none | "(null)") ;;
    *) exec "$FATSQSH_CARRIED_PROLOG" "$@" ;;
esac
