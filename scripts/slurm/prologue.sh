# shellcheck shell=sh
# Source this in a job script, with FATSQSH_BASE set, and FATSQSH_TARBALL, FATSQSH_SOURCE or FATSQSH_PACKAGE.
# It exports FATSQSH_IMAGE, SKIP_INSTALL, FATSQSH_KEY and FATSQSH_STATUS as `fatsqsh build` does. Where SKIP_INSTALL is 0,
# the job must install for itself. Where it is 1, `eval "$FATSQSH_SCRIPT"` in the container applies [job-env].
#
# If fatsqsh is missing or crashes, the job gets the base image, SKIP_INSTALL=0 and an empty FATSQSH_SCRIPT.
# It fails only on a mistake in the call or the recipe, and on a fallback with FATSQSH_STRICT=1.
# Set FATSQSH_PROLOGUE=lookup for a job that must never build or wait.

fatsqsh_use_base() {
    echo "fatsqsh: no answer from fatsqsh (status $1); using the base image" >&2
    FATSQSH_IMAGE=${FATSQSH_BASE:?names the base image, and is not set}
    case $FATSQSH_IMAGE in
    /*) ;;
    .* | *.sqsh) FATSQSH_IMAGE=$PWD/$FATSQSH_IMAGE ;;
    *)
        # pyxis spells a registry image host#repository.
        FATSQSH_IMAGE=${FATSQSH_IMAGE#docker://}
        case ${FATSQSH_IMAGE%%/*} in
        "$FATSQSH_IMAGE" | *'#'*) ;;
        docker.io) FATSQSH_IMAGE=${FATSQSH_IMAGE#*/} ;;
        *.* | *:* | localhost) FATSQSH_IMAGE=${FATSQSH_IMAGE%%/*}#${FATSQSH_IMAGE#*/} ;;
        esac
        ;;
    esac
    export FATSQSH_IMAGE SKIP_INSTALL=0 FATSQSH_KEY='' FATSQSH_STATUS=fallback
}

fatsqsh_prologue() {
    export FATSQSH_SCRIPT=''
    fatsqsh_status=0
    fatsqsh_answer=$(fatsqsh "${FATSQSH_PROLOGUE:-build}") || fatsqsh_status=$?
    case $fatsqsh_status:$fatsqsh_answer in
    0:'export FATSQSH_IMAGE='*'export FATSQSH_STATUS='* | 1:'export FATSQSH_IMAGE='*'(exit 1)' | 2:*'(exit 2)')
        eval "$fatsqsh_answer" || return
        ;;
    *) fatsqsh_use_base "$fatsqsh_status" ;;
    esac
    FATSQSH_SCRIPT=$(fatsqsh install-script 2>/dev/null) || FATSQSH_SCRIPT=''
    unset fatsqsh_status fatsqsh_answer
}

fatsqsh_prologue
