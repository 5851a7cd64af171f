"""Keeps the logins of git requirements off command lines, and out of the image."""

from __future__ import annotations

import re
from typing import Mapping
from urllib.parse import quote, unquote

from fatsqsh.guest.requirements import VARIABLE, expand

_URL_WITH_LOGIN = re.compile(r"git\+(https?://)([^/\s]+)@([^/\s]+)([^@#?\s]*)")
# This is how git hands `-c` to its children. Unlike GIT_CONFIG_COUNT, it works before git 2.31.
_CONFIG_VARIABLE = "GIT_CONFIG_PARAMETERS"
_HELPER = '!f() { printf "username=%%s\\npassword=%%s\\n" "$%s" "$%s"; }; f'


class GitLogins:
    """Moves logins from git URLs to a credential helper that reads them from the environment.

    A login in a URL would be an argument of git, which every user of the node can see, and would
    stay in the configuration of an editable clone.
    """

    def __init__(self, env: Mapping[str, str]) -> None:
        self.env = dict(env)  # `take_from` adds the logins
        self._servers: set[str] = set()
        self._count = 0

    def take_from(self, line: str) -> str:
        """The line without the login of its git URL."""
        text = line
        if not _URL_WITH_LOGIN.search(text):
            text = expand(line, self.env)  # a variable may hold the whole URL
        match = _URL_WITH_LOGIN.search(text)
        if match is None:
            return line
        scheme, login, host, path = match.groups()
        if text == line and ":" not in login and not VARIABLE.search(login):
            return line  # only a user name; git looks up the password itself
        user, _, password = login.partition(":")
        server = scheme + expand(host, self.env)
        if server not in self._servers:  # submodules on this server need the login too
            self._servers.add(server)
            self._add(server, user, password)
        self._add(server + quote(expand(path, self.env), safe="/%"), user, password)
        return text[: match.start(2)] + text[match.start(3) :]

    def _add(self, url: str, user: str, password: str) -> None:
        self._count += 1
        names = (f"FATSQSH_GIT_USER_{self._count}", f"FATSQSH_GIT_PASSWORD_{self._count}")
        for name, value in zip(names, (user, password)):
            self.env[name] = expand(unquote(value), self.env)
        # The empty value disables the image's helpers, which might store the login in a file.
        settings = [f"'credential.{url}.helper={helper}'" for helper in ("", _HELPER % names)]
        self.env[_CONFIG_VARIABLE] = " ".join(
            [self.env.get(_CONFIG_VARIABLE, ""), *settings]
        ).strip()
