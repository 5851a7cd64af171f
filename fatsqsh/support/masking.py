"""Keeps the call's secrets out of everything that is printed or stored."""

from typing import Any

from fatsqsh.guest.masking import MASK, mask_urls
from fatsqsh.support import context

__all__ = ["MASK", "hide", "hide_passwords", "hide_variables", "mask", "mask_json", "mask_urls"]


def hide_variables(*secret_names: str) -> None:
    """Hide the values of these variables, and the logins and tokens in indexes and proxies."""
    from fatsqsh.guest.variables import passed_variables

    variables = passed_variables(context.environ(), secret_names)
    context.current().secrets.add_variables(variables, secret_names)


def hide(secret: str) -> None:
    """Mask `secret` for the rest of this call, also where a program prints it outside a URL."""
    context.current().secrets.add(secret)


def hide_passwords(text: str) -> None:
    """Hide the login and the tokens of each URL in `text`."""
    context.current().secrets.add_from_urls(text)


def mask(text: str) -> str:
    return context.current().secrets.mask(text)


def mask_json(value: Any) -> Any:
    """A copy of a JSON value, with the URLs in its strings masked."""
    if isinstance(value, dict):
        return {name: mask_json(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [mask_json(item) for item in value]
    if isinstance(value, str):
        return mask_urls(value)
    return value
