#!/bin/sh
# srun's prolog under `fatsqsh srun`. It adds the job's id to the cache's events, for
# `fatsqsh list --job`, and then becomes the prolog whose place it took.
if [ -w "$FATSQSH_JOB_RECORD_FILE" ] && [ -n "$SLURM_JOB_ID" ]; then
    printf '%s,"job":"%s"}\n' "$FATSQSH_JOB_RECORD_START" "$SLURM_JOB_ID" >>"$FATSQSH_JOB_RECORD_FILE"
fi
case $FATSQSH_JOB_RECORD_NEXT in
    "" | none | "(null)") ;;
    *) exec "$FATSQSH_JOB_RECORD_NEXT" "$@" ;;
esac
