"""Every flag has its variable, and the JSON fields and exit codes that were released stay."""

import re

import pytest

from fatsqsh.cli.app import COMMANDS, application
from scripts.reference import variable_of
from tests.support.driver import QUICK

OPERANDS = {
    "run": ["--", "true"],
    "srun": ["--", "true"],
    "show": ["a"],
    "diff": ["a", "b"],
    "pin": ["a"],
    "unpin": ["a"],
    "lease": ["a"],
}
# The variables that refuse arbitrary text. That shows that they are read.
VALIDATED = re.compile(
    r"FATSQSH_(SHA256|ARCH|RUNTIME|METHOD|STRICT|\w*TIMEOUT|\w+_AFTER|\w+_AGE|MAX_\w+|MIN_FREE"
    r"|CPUS|NO_WAIT|ENV|MOUNT|LOG|SINCE|DEEP|REPAIR|OLDER_THAN|DRY_RUN|QUIET)"
)

ANSWER = "status key image skip_install"
FIELDS = {
    "build": ANSWER,
    "lookup --tarball-id other": ANSWER,
    "build --tarball /none": f"{ANSWER} reason cause log",
    "build --arch vax": f"{ANSWER} reason",
    "submit --no-wait": f"{ANSWER} job_id dependency",
    "lease KEY --job 7 --cluster far": "key job cluster",
    "list": """builds images.key images.image images.base images.tarball images.size images.built
        images.last_use images.pinned images.leases.cluster images.leases.job""",
    "show KEY": """format key id fatsqsh built host job runtime method layer.name layer.reused
        seconds install-seconds steps inputs.base.path inputs.tarball.path inputs.arch
        inputs.install inputs.profiles validators.base validators.tarball.size tarball-sha256
        size checksum.offset checksum.length checksum.sha256 packages image""",
    "show KEY --log": "key path log",
    "diff KEY KEY": "old new inputs packages",
    "explain": "key state findings.state findings.text findings.time nearest",
    "explain --arch s390x": """nearest.key nearest.differences.name nearest.differences.old
        nearest.differences.new""",
    "stats": """window_seconds hits misses builds fallbacks pruned seconds_saved gpu_hours_saved
        method disk.image disk.base disk.deps disk.log disk.leftover""",
    "verify": "damaged checked.name checked.state checked.detail",
    "pin KEY": "keys pinned",
    "unpin KEY": "keys pinned",
    "prune --max-size 0 --dry-run": """removed dry_run freed size over_budget errors spared.kind
        spared.name spared.size spared.last_use spared.reason""",
    "doctor": "can_build findings.check findings.state findings.detail findings.fix",
}
EXIT_CODES = {
    "": 2,
    "--help": 0,
    "-h": 0,
    "help": 0,
    "--version": 0,
    "nonsense": 2,
    "build -h": 0,
    "srun -h": 0,
    "lookup": 0,
    "lookup --strict": 1,
    "lookup --strict --no-strict": 0,
    "lookup --sha256= --arch= --format= --lock-timeout=": 0,
    "lookup extra": 2,
    "lookup --cache": 2,
    "lookup --base": 2,
    "build --base /none.sqsh": 0,
    "build --base /none.sqsh --strict": 1,
    "build --cache-timeout 0": 2,
    "run true": 2,
    "run --": 2,
    "srun true": 2,
    "run --base /none.sqsh -- true": 1,
    "install-script": 0,
    "key": 0,
    "list": 0,
    "list --format sh": 2,
    "show": 2,
    "show zz": 2,
    "show 0": 1,
    "diff 0": 2,
    "pin": 2,
    "pin 0": 1,
    "unpin 0000000000000000": 0,
    "lease 0": 2,
    "verify 0": 1,
    "prune --min-free 101%": 2,
    "completion bash": 0,
    "completion zsh": 0,
    "completion tcsh": 0,
    "completion fish": 0,
    "completion dos": 2,
}


def fields_in(value, prefix=""):
    """The dotted names in a JSON document."""
    if isinstance(value, list):
        return {name for item in value for name in fields_in(item, prefix)}
    found = set()
    if isinstance(value, dict):
        for name, item in value.items():
            found |= {prefix + name} | fields_in(item, f"{prefix}{name}.")
    return found


def options_of(command):
    return [one for one in command.params if one.param_type_name == "option"]


@pytest.mark.parametrize("command", ["lookup", "key", "explain", "submit", "prune", "verify"])
def test_every_flag_is_accepted_and_may_be_empty(fat, command):
    words = []
    for option in options_of(application([command]).commands[command]):
        if option.is_flag:
            words += [option.opts[0], *option.secondary_opts]
        else:
            words += [option.opts[0], ""]
    request = ["--base", "/none.sqsh", "--tarball", "/none"] if "--base" in words else []
    assert fat.text(command, *words, *request, PATH="/nowhere").code != 2


@pytest.mark.stress
def test_every_validated_variable_is_read(fat):
    readers = {}
    for name, command in application(COMMANDS).commands.items():
        for option in options_of(command):
            variable = variable_of(command, option)
            if VALIDATED.fullmatch(variable or ""):
                readers.setdefault(variable, name)
    assert len(readers) > 20
    for variable, command in readers.items():
        done = fat.text(command, *OPERANDS.get(command, []), **{variable: "?"})
        assert done.code == 2, variable
        assert variable in done.stderr


@pytest.mark.stress
def test_every_json_field(fat):
    fat.recipe(QUICK + 'setup = ["true"]')
    key = fat.built().key
    for line, fields in FIELDS.items():
        answer = fat(*line.replace("KEY", key).split())
        assert set(fields.split()) <= fields_in(answer.json), line


@pytest.mark.stress
def test_every_exit_code(fat):
    assert {line: fat.text(*line.split()).code for line in EXIT_CODES} == EXIT_CODES


def test_sruns_own_options_are_passed_on_whole(fat):
    fat.fake("srun", 'printf "%s\\n" "$@"')
    theirs = ["-pshared", "-N2", "-J", "h", "--time=5", "--partition", "gpu", "-vvv"]
    done = fat("srun", *theirs, "--", "true", "--help", SLURM_JOB_ID=1, SLURMD_NODENAME="n1")
    assert "\n".join(theirs) in done.stdout
    assert done.stdout.endswith("true\n--help\n")
