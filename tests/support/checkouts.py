"""Git checkouts, for `--source`."""

import subprocess

FILES = {
    "App/note": "one",
    "pkg/b.py": "lower",
    "lines.txt": "a\nb\n",
    ".gitignore": "*.log\nbuild/\n",
}
_SETTINGS = ["user.name=Test", "user.email=test@example.invalid", "protocol.file.allow=always"]


class Checkout:
    """A directory under `fat`'s, whose files are committed."""

    def __init__(self, fat, files, name="checkout"):
        self.fat = fat
        self.path = fat.tmp_dir / name
        self.write(files)
        self.git("init", "--quiet")
        self.commit()

    def write(self, files):
        for name, content in files.items():
            self.fat.write(self.path / name, content)

    def git(self, *words):
        settings = [word for setting in _SETTINGS for word in ("-c", setting)]
        env = {"PATH": "/usr/local/bin:/usr/bin:/bin", "HOME": str(self.fat.tmp_dir)}
        command = ["git", *settings, *map(str, words)]
        subprocess.run(command, cwd=self.path, env=env, check=True, capture_output=True)

    def commit(self):
        self.git("add", "--all")
        self.git("commit", "--quiet", "--message=commit")

    def use(self, live="0"):
        """Make it the source of `fat`'s request. With `live=None`, each command has its default."""
        self.fat.env |= {"FATSQSH_TARBALL": None, "FATSQSH_SOURCE": self.path}
        self.fat.env.setdefault("FATSQSH_LIVE", live)
        return self
