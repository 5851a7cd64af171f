"""Bases as they are in the field: with a venv, or with packages of their own."""

from tests.support.artifacts import PACKAGES, changed_base

VENV = """mkdir -p opt/venv/bin; ln -s /usr/bin/python3 opt/venv/bin/python3; : >etc/profile
    printf 'home = /usr/bin\\ninclude-system-site-packages = %s\\n' >opt/venv/pyvenv.cfg
    echo PATH=/opt/venv/bin:/usr/bin >etc/environment
"""


def preinstalled(name, version, directory=PACKAGES, has_record=True):
    """Shell text that puts a package into a base."""
    info = f"{name}-{version}.dist-info"
    script = f"""mkdir -p {directory}/{info}; echo 'VERSION = "{version}"' >{directory}/{name}.py
        printf 'Metadata-Version: 2.1\\nName: {name}\\nVersion: {version}\\n' \\
            >{directory}/{info}/METADATA\n"""
    if has_record:
        script += f"printf '%s,,\\n' {name}.py {info}/METADATA {info}/RECORD"
        script += f" >{directory}/{info}/RECORD\n"
    return script


def use_base(fat, base, script):
    fat.env["FATSQSH_BASE"] = changed_base(base, fat.tmp_dir / "changed.sqsh", script)
