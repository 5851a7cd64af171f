"""Makes changes of owner and user succeed without effect, as they do under Enroot.

Only root is mapped in the container, so dpkg and tar would otherwise fail on any file of another user.
"""

import struct

# For each architecture: its audit number, and its chown, setuid and setgroups calls in all their forms.
_CALLS = {
    "x86_64": (0xC000003E, (92, 93, 94, 260, 105, 106, 113, 114, 116, 117, 119)),
    "aarch64": (0xC00000B7, (54, 55, 143, 144, 145, 146, 147, 149, 159)),
}
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ALLOW, _RETURN_ZERO = 0x7FFF0000, 0x00050000


def pretend_filter(machine: str) -> bytes:
    """A classic BPF program, or nothing for an architecture that is not listed."""
    if machine not in _CALLS:
        return b""
    audit, calls = _CALLS[machine]
    program = [(_LOAD, 0, 0, 4), (_JUMP_IF_EQUAL, 0, len(calls) + 1, audit), (_LOAD, 0, 0, 0)]
    program += [(_JUMP_IF_EQUAL, len(calls) - index, 0, call) for index, call in enumerate(calls)]
    program += [(_RETURN, 0, 0, _ALLOW), (_RETURN, 0, 0, _RETURN_ZERO)]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in program)
