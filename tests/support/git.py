"""A git repository behind `git http-backend`, on a test's web server."""

import base64
import os
import subprocess

from tests.support.projects import static_project


def basic(login):
    return "Basic " + base64.b64encode(login.encode()).decode()


class Repository:
    """It holds the project `lib`, and lets in those who give one of `logins`."""

    def __init__(self, web, directory):
        self.directory = directory
        self.url = f"{web.url}/lib/.git"
        self.logins = []
        directory.mkdir()
        self.git("init", "--initial-branch=main", "lib")
        web.tricks["refs"] = self._answer
        web.tricks["git-upload-pack"] = self._answer

    def git(self, *words):
        author = ["-c", "user.name=tests", "-c", "user.email=tests@example.invalid"]
        env = {"PATH": os.environ["PATH"]}
        command = ["git", *author, *words]
        subprocess.run(command, cwd=self.directory, env=env, check=True, capture_output=True)

    def commit(self, version, tag):
        for name, text in static_project("lib", version, name="lib").items():
            (self.directory / name).write_text(text)
        self.git("-C", "lib", "add", ".")
        self.git("-C", "lib", "commit", "--message", version)
        self.git("-C", "lib", "tag", "--force", "--annotate", "--message", tag, tag)

    def head(self):
        return (self.directory / "lib/.git/refs/heads/main").read_text().strip()

    def _answer(self, handler):
        body = handler.rfile.read(int(handler.headers.get("Content-Length", 0)))
        if self.logins and handler.headers["Authorization"] not in map(basic, self.logins):
            handler.send(401, b"", {"WWW-Authenticate": 'Basic realm="git"'})
            return
        path, _, query = handler.path.partition("?")
        env = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": str(self.directory),
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": handler.headers.get("Git-Protocol", ""),
            "REQUEST_METHOD": handler.command,
            "CONTENT_TYPE": handler.headers.get("Content-Type", ""),
            "PATH_INFO": path,
            "QUERY_STRING": query,
        }
        done = subprocess.run(["git", "http-backend"], input=body, env=env, capture_output=True)
        head, _, content = done.stdout.partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().splitlines())
        handler.send_head(int(headers.pop("Status", "200")[:3]), len(content), headers)
        handler.wfile.write(content)
