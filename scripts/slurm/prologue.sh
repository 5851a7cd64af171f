# shellcheck shell=sh
# Source this in a job script, with FATSQSH_BASE set, and FATSQSH_TARBALL, FATSQSH_SOURCE or FATSQSH_PACKAGE.
# It exports FATSQSH_IMAGE, SKIP_INSTALL, FATSQSH_KEY and FATSQSH_STATUS as `fatsqsh build` does, and the install
# script as FATSQSH_SCRIPT.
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

# Linux allows a variable 128 KiB. A longer script is exported in parts, which FATSQSH_SCRIPT joins.
fatsqsh_export_script() {
    fatsqsh_size=$(printf %s "$1" | wc -c)
    if [ "$fatsqsh_size" -le 120000 ]; then
        FATSQSH_SCRIPT=$1
        return
    fi
    fatsqsh_joined=''
    fatsqsh_number=0
    export FATSQSH_SCRIPT_PARTS=''
    while [ $((fatsqsh_number * 120000)) -lt "$fatsqsh_size" ]; do
        # The dot keeps the shell from dropping line breaks at the end of the part.
        fatsqsh_part=$(printf %s "$1" | tail -c +$((fatsqsh_number * 120000 + 1)) | head -c 120000 || :; echo .)
        fatsqsh_number=$((fatsqsh_number + 1))
        export "FATSQSH_SCRIPT_$fatsqsh_number=${fatsqsh_part%.}"
        FATSQSH_SCRIPT_PARTS="$FATSQSH_SCRIPT_PARTS FATSQSH_SCRIPT_$fatsqsh_number"
        fatsqsh_joined="$fatsqsh_joined\${FATSQSH_SCRIPT_$fatsqsh_number:?}"
    done
    # shellcheck disable=SC2089  # the job gives it to eval, quotes and all
    FATSQSH_SCRIPT="eval \"$fatsqsh_joined\""
}

fatsqsh_prologue() {
    # shellcheck disable=SC2090
    export FATSQSH_SCRIPT=''
    fatsqsh_status=0
    fatsqsh_answer=$(fatsqsh "${FATSQSH_PROLOGUE:-build}") || fatsqsh_status=$?
    case $fatsqsh_status:$fatsqsh_answer in
    0:'export FATSQSH_IMAGE='*'export FATSQSH_STATUS='* | 1:'export FATSQSH_IMAGE='*'(exit 1)' | 2:*'(exit 2)')
        eval "$fatsqsh_answer" || return
        ;;
    *) fatsqsh_use_base "$fatsqsh_status" ;;
    esac
    fatsqsh_answer=$(fatsqsh install-script 2>/dev/null) || fatsqsh_answer=''
    # As an argument of this function, the script stays out of the environment even under `set -a`.
    set -- "$fatsqsh_answer"
    unset fatsqsh_status fatsqsh_answer
    fatsqsh_export_script "$1"
    unset fatsqsh_size fatsqsh_joined fatsqsh_number fatsqsh_part
}

fatsqsh_prologue
