"""Shell text that gives a command the image's own variables, as Enroot's start-up does."""

from __future__ import annotations

# Enroot reads /etc/environment as text, not as shell, and strips one pair of quotes.
_ENVIRONMENT = r"""
unset LC_ALL
export HOME="${HOME:-/root}" USER=root
export PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
[ -r /etc/environment ] && while read -r line || [ -n "$line" ]; do
    name=${line%%=*} value=${line#*=}
    case $name in "$line" | '' | [0-9]* | *[!A-Za-z0-9_]*) continue ;; esac
    case $value in [\"\']*[\"\']) value=${value#?} value=${value%?} ;; esac
    export "$name=$value"
done </etc/environment
unset name value line
"""
# Enroot starts a login shell. So the image's profile may replace PATH, and thereby decide which
# Python gets the packages.
_LOGIN = """
shell=/bin/sh
[ -r /etc/passwd ] && while IFS=: read -r _ _ id _ _ _ program; do
    [ "$id" = 0 ] && [ -x "$program" ] && shell=$program && break
done </etc/passwd
exec "${SHELL:-$shell}" -l -c "$0" fatsqsh "$@"
"""
_NO_LOGIN = 'exec /bin/sh -c "$0" fatsqsh "$@"'


def start_command(script: str, login_shell: bool) -> list[str]:
    """Runs the shell text `script`. Further words become its arguments."""
    if login_shell:
        return ["/bin/sh", "-c", _ENVIRONMENT + _LOGIN, script]
    return ["/bin/sh", "-c", _ENVIRONMENT + _NO_LOGIN, script]
