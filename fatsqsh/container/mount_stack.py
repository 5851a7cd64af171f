"""A program that mounts images, and an overlay on the first COUNT of them.

    mount_stack.py DIRECTORY COUNT DRIVER IMAGE [DRIVER IMAGE]...

An empty DRIVER says that the image is a directory, which needs no mount of its own.

It prints its own id and those of the drivers, and stays to hold the namespace that containers then
join. It calls mount(2) itself, because mount(8) refuses a user who is not root in the namespace,
and from util-linux 2.39 on takes only 256 bytes of `lowerdir`. It imports nothing of ours, so that
it starts quickly.
"""

import ctypes
import os
import signal
import stat
import sys
import time

_NOSUID_AND_NODEV = ctypes.c_ulong(0x6)  # as Enroot mounts any root


def main(directory: str, count: str, *words: str) -> None:
    # The mount points are named 1, 2 and so on, which keeps commas and colons out of the options.
    os.chdir(directory)
    env = {"PATH": os.environ["PATH"]}  # noqa: TID251
    drivers = {}
    for number, (driver, image) in enumerate(zip(words[::2], words[1::2], strict=True), 1):
        if not driver:
            os.symlink(image, str(number))
            continue
        os.mkdir(str(number))
        command = [*driver.split(), "-f", image, str(number)]
        drivers[str(number)] = os.posix_spawnp(command[0], command, env)
    for point, pid in drivers.items():
        while not os.path.ismount(point):
            if os.waitpid(pid, os.WNOHANG)[0]:
                for other in set(drivers.values()) - {pid}:  # or it could mount after we have gone
                    os.kill(other, signal.SIGKILL)
                sys.exit("squashfuse ended")
            time.sleep(0.002)
    lower = [str(number) for number in range(int(count), 0, -1)]
    os.chmod("upper", stat.S_IMODE(os.stat(lower[0]).st_mode))
    # `volatile` keeps the unmount from syncing the whole file system.
    options = f"lowerdir={':'.join(lower)},upperdir=upper,workdir=work,userxattr,volatile"
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.mount(b"overlay", b"root", b"overlay", _NOSUID_AND_NODEV, options.encode()):
        sys.exit(f"mount: {os.strerror(ctypes.get_errno())}")
    # The kernel makes these with no permissions, and then Enroot 3's `enroot remove` fails.
    for parent, names, _ in os.walk("work"):
        for name in names:
            os.chmod(os.path.join(parent, name), 0o700)
    if os.path.isdir("root/etc"):  # on some nodes the mount succeeds and a copy-up does not
        times = os.lstat("root/etc")
        os.utime("root/etc", ns=(times.st_atime_ns, times.st_mtime_ns), follow_symlinks=False)
    print("mounted", os.getpid(), *drivers.values(), flush=True)
    while True:
        signal.pause()


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except OSError as error:
        sys.exit(str(error))
