"""Makes changes of owner and user succeed without effect, as they do under Enroot.

Only root is mapped in the container, so dpkg and tar would otherwise fail on any file that
belongs to another user.
"""

import struct

# For each architecture: its audit number, and the numbers of its chown, setuid and setgroups
# system calls in all their forms.
_CALLS = {
    "x86_64": (0xC000003E, (92, 93, 94, 260, 105, 106, 113, 114, 116, 117, 119)),
    "aarch64": (0xC00000B7, (54, 55, 143, 144, 145, 146, 147, 149, 159)),
}

# Operations of classic BPF.
_LOAD = 0x20
_JUMP_IF_EQUAL = 0x15
_RETURN = 0x06

# Offsets in the kernel's `struct seccomp_data`.
_CALL_NUMBER = 0
_ARCHITECTURE = 4

# What a filter can return.
_ALLOW = 0x7FFF0000
_PRETEND = 0x00050000  # skip the call, and report an errno of 0


def pretend_filter(machine: str) -> bytes:
    """A seccomp filter, or nothing for an architecture that is not listed."""
    if machine not in _CALLS:
        return b""
    architecture, calls = _CALLS[machine]
    program = [
        _instruction(_LOAD, _ARCHITECTURE),
        # Another architecture numbers its calls differently, so skip ahead to _ALLOW.
        _instruction(_JUMP_IF_EQUAL, architecture, skip_if_false=len(calls) + 1),
        _instruction(_LOAD, _CALL_NUMBER),
    ]
    for index, call in enumerate(calls):
        # A match skips the remaining comparisons and _ALLOW.
        program.append(_instruction(_JUMP_IF_EQUAL, call, skip_if_true=len(calls) - index))
    program.append(_instruction(_RETURN, _ALLOW))
    program.append(_instruction(_RETURN, _PRETEND))
    return b"".join(program)


def _instruction(code: int, operand: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", code, skip_if_true, skip_if_false, operand)
