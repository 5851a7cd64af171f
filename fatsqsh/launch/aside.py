"""Works something out in a child process.

A process that has threads cannot join a user namespace, and reading a request may leave some.
"""

import os
from collections.abc import Callable
from contextlib import suppress

from fatsqsh.support import context
from fatsqsh.support.listener import Listener


def in_child_process(work: Callable[[], str]) -> str:
    """Its answer, or nothing if it fails. It says nothing either way."""
    reading, writing = os.pipe()
    child = os.fork()
    if not child:
        try:
            with context.using(context.Context(Listener())):
                os.write(writing, work().encode())
        finally:
            os._exit(0)  # a child must never return into its parent's code
    os.close(writing)
    with open(reading) as pipe:
        answer = pipe.read()
    with suppress(ChildProcessError):  # SIGCHLD may be ignored
        os.waitpid(child, 0)
    return answer
