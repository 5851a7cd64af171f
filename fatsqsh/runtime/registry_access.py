"""How a registry is reached, by fatsqsh itself and by the programs that import from it."""

from __future__ import annotations

from fatsqsh.guest.variables import CERTIFICATES, PROXIES
from fatsqsh.runtime.site import enroot_setting
from fatsqsh.support import context
from fatsqsh.support.masking import hide_passwords

# The user of a login whose password is a token. The first is Docker's own convention.
IDENTITY_TOKEN = "<token>"  # lasts, and is traded for an access token
ACCESS_TOKEN = "<access-token>"

_IN_ENROOT_CONF = (
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "http_proxy",
    "https_proxy",
    "all_proxy",
    "no_proxy",
)


def network_variables() -> dict[str, str]:
    """The caller's proxies and certificates, and those that the site gives Enroot."""
    variables = {name: context.environ().get(name, "") for name in (*CERTIFICATES, *PROXIES)}
    for name in _IN_ENROOT_CONF:
        variables[name] = enroot_setting(name)
    for name in PROXIES:
        hide_passwords(variables[name])
    return {name: value for name, value in variables.items() if value}
