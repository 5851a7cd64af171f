"""Job steps on the cluster, and what their tasks see."""

import json
import re

ENTER = ["fatsqsh", "enter"]
SHOW = ["sh", "-c", "echo $SKIP_INSTALL $(cat /note)"]


def srun(fat, *words, **env):
    return fat.spawn("srun", *words, **env).wait()


DESCRIBE = """
import json, os, pathlib, pwd
mounts = [line.split() for line in open("/proc/self/mountinfo")]
status = [line for line in open("/proc/self/status") if line.startswith(("CapEff", "Seccomp:"))]
view = {
    "variables": dict(os.environ),
    "mounts": sorted({f"{fields[4]} {fields[5][:2]}" for fields in mounts}),
    "user": [os.getuid(), os.getgid(), list(pwd.getpwuid(os.getuid())), status],
    "accounts": pathlib.Path("/etc/passwd").read_text(),
    "directory": os.getcwd(),
    "hook": pathlib.Path("/hooked").read_text(),
    "note": [pathlib.Path("/note").read_text(), os.stat("/note").st_uid],
}
pathlib.Path("/out", os.environ["SLURM_PROCID"]).write_text(json.dumps(view))
"""
IMAGE = """
printf 'PYTORCH_VERSION=2\\nBOTH=image\\nKEPT=image\\n' >>etc/environment
printf 'mkdir -p "/work" 2> /dev/null\\ncd "/work" && unset OLDPWD || exit 1\\n' >etc/rc
printf '[ -s /etc/rc.local ] && . /etc/rc.local\\nexport ENTERED=1\\nexec "$@"\\n' >>etc/rc
"""
# These differ between any two steps, or are a launcher's own.
VARYING = re.compile(
    r"SLURM_(STEP_?ID|TASK_PID|.*PORT|LAUNCH)|_?SLURM_SPANK|FATSQSH_LAUNCHER|SHLVL$|_$"
)


def view_of(file):
    view = json.loads(file.read_text())
    variables = view["variables"].items()
    view["variables"] = {name: text for name, text in variables if not VARYING.match(name)}
    return view
