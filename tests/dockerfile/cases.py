"""Dockerfiles that cover each instruction and form, for a comparison with buildah.

After a change here, `python -m tests.dockerfile.buildah` records the expected results again.
"""

import tarfile
from typing import NamedTuple

from tests.support.artifacts import member, tarball
from tests.support.dockerfiles import Link, WithMode

BASE = "localhost/base"
SECRET = "a-secret-value"


class Case(NamedTuple):
    text: str | bytes
    files: dict = {}  # noqa: RUF012
    build_args: tuple = ()
    target: str = ""


_TREE = {
    "a.txt": "a\n",
    "b.txt": "b\n",
    "with space.txt": "space\n",
    ".hidden": "hidden\n",
    "run.sh": WithMode(0o775, "#!/bin/sh\n"),
    "dir/one": WithMode(0o640, "one\n"),
    "dir/sub/two.py": "two\n",
    "dir/sub/three.md": "three\n",
    "dir/empty": WithMode(0o750, None),
    "dir/to-one": Link("one"),
    "dir/absolute": Link("/etc/passwd"),
    "dir/dangling": Link("nowhere"),
    "to-a": Link("a.txt"),
    "to-dir": Link("dir/sub"),
}
_ARCHIVE = {
    member("top", tarfile.DIRTYPE, mode=0o750): None,
    member("top/tool", mode=0o755): "tool\n",
    member("top/shared", mode=0o666): "shared\n",
    member("top/link", tarfile.SYMTYPE, linkname="tool"): None,
}
_CONTINUED = """\
# A comment.
FROM localhost/base
  # An indented one.
env LOWER=case
ENV A=1 \\
    # A comment within.
    B="two \\
 words" \\  \t

    C=3
RUN echo one \\
# Here too.
    "#two" \\
\t three >/out # and the shell's own
WORKDIR /continued
CMD ["a", \\
     "b"]
"""

CASES = {
    "variables and quoting": Case(r"""
ARG IMAGE=localhost/base GLOBAL=global
ARG DERIVED=${GLOBAL}-derived
FROM $IMAGE
ENV UNSEEN=[$GLOBAL]
ARG GLOBAL
ARG DERIVED
ARG GIVEN=default
ARG KEPT=default
ARG UNSET
ARG TARGETOS
ENV OLD spelling with  spaces and "quotes"
ENV A=1 B="two words" C=back\ slash D='single $A' E="double $A" F=\$A G=""
ENV A=2 BEFORE=$A
ENV AFTER=$A-${A}x
ENV DEFAULT=${UNSET:-y} SET=${A:-y} PLUS=${A:+y} NO_PLUS=${UNSET:+y} EMPTY=${G:-y}
ENV NESTED=${UNSET:-${A}z} ESCAPED="say \"hi\"" LITERAL='${A}' QUOTED="'both'"
ENV PATH=/opt/bin:$PATH FROM_ARGS="$GLOBAL $DERIVED $GIVEN $KEPT $TARGETOS"
RUN echo "$GIVEN|$KEPT|${UNSET-unset}|$B|$D|$HOME|$PATH|${IMAGE-unset}" >/out
""", build_args=("GIVEN=given value",)),
    "copy": Case("""
FROM localhost/base
COPY a.txt /renamed
COPY a.txt b.txt /two/
COPY ["with space.txt", "/json dir/"]
COPY dir /whole
COPY dir/sub/ /slashes/
COPY *.txt .h* /globs/
COPY dir/s?b/[t]*.py /etc
COPY dir/[eost]* /flattened/
WORKDIR /relative
COPY run.sh /b.txt ./
COPY --chown=1:1 --chmod=700 dir/sub modes/
""", _TREE),
    "links": Case("""
FROM localhost/base
RUN mkdir /real && ln -s /real /absolute && ln -s ../real /etc/relative
COPY to-a /followed
COPY to-dir /through
COPY to-dir/two.py /absolute/
COPY b.txt /etc/relative/b
COPY a.txt /bin/
""", _TREE),
    "dockerignore": Case("""
FROM localhost/base
COPY . /all
COPY --exclude=*.txt --exclude=dir . /some/
""", {
        **_TREE,
        ".dockerignore": "# A comment.\nDockerfile\n*.txt\n!b.txt\n**/*.md\n/dir/empty\n"
        "logs\n!logs/kept/yes\nto-*\n",
        "logs/no": "",
        "logs/kept/yes": "yes",
        "logs/kept/no": "",
        "dir/deep.txt": "stays",
    }),
    "add": Case("""
FROM localhost/base
ADD plain.tar /plain
ADD packed.tgz /packed/
ADD a.txt fake.tar.gz /files/
COPY packed.tgz /not-unpacked/
ADD dir /dir
""", {
        **_TREE,
        "plain.tar": tarball(_ARCHIVE, ""),
        "packed.tgz": tarball(_ARCHIVE, "xz"),
        "fake.tar.gz": "no archive\n",
    }),
    "stages": Case("""
FROM localhost/base AS first
ENV INHERITED=yes
WORKDIR /made
RUN echo first >file && ln -s /made/file link && mkdir -m 700 sub && echo x >sub/x
ONBUILD RUN echo triggered >/triggered
FROM scratch AS files
COPY a.txt /in/a
COPY --from=first /made/ /in/made/
FROM first AS unused
RUN false
FROM first AS final
COPY --from=files /in /from-scratch
COPY --from=0 /made/link /followed
COPY --from=first /made/f* /globbed/
RUN --mount=type=bind,from=files,source=/in,target=/mnt/in cat /mnt/in/a >bound
FROM final
RUN false
""", _TREE, target="final"),
    "heredocs": Case("""
FROM localhost/base
ARG NAME=world
RUN <<EOF
echo "hello $NAME" >/script
echo 'two' >>/script
EOF
RUN cat <<ONE >/one && cat <<-'TWO' >/two
expanded $NAME
ONE
\tliteral $NAME
\tTWO
COPY <<"EOF" /literal
hello $NAME "quoted"
EOF
"""),
    "mounts": Case("""
FROM localhost/base
WORKDIR /work
RUN --mount=type=bind,source=dir/one,target=one --mount=target=/context \\
    cat one /context/a.txt >/read
RUN --mount=type=bind,source=dir,target=/rw,rw echo lost >/rw/one && cat /rw/one >/written
RUN --mount=type=cache,id=comparison,target=/cache echo cached >/cache/file
RUN --mount=type=cache,id=comparison,target=/again cat /again/file >/from-cache
RUN --mount=type=secret,id=token VALUE="$(cat /run/secrets/token)" && echo ${#VALUE} >/length
RUN --mount=type=tmpfs,target=/scratch echo lost >/scratch/file
""", _TREE),
    "run": Case("""
FROM localhost/base
RUN echo kept >/tmp/file && rm -r /etc/pam.d /etc/issue && echo 1 >/gone
RUN cat /tmp/file >/from-tmp && mkdir /etc/pam.d && rm /gone
RUN ["/bin/sh", "-c", "echo \\"$0 $1\\" >/exec", "$HOME", "two words"]
SHELL ["/bin/bash", "-o", "pipefail", "-c"]
WORKDIR /a
WORKDIR b/../c
RUN [[ -n $BASH_VERSION ]] && pwd >/directory && mkdir -m 1777 /open \\
    && echo app:x:1000:1000::/home/app:/bin/sh >>/etc/passwd
USER app
RUN echo $HOME >/open/home
USER 1000:1000
WORKDIR /last
LABEL a=b "c d"="e"
EXPOSE 80/tcp
STOPSIGNAL SIGINT
HEALTHCHECK --interval=5s CMD true
SHELL ["/bin/sh", "-c"]
ENTRYPOINT exec server --port $PORT
"""),
    "an entry point drops the inherited command": Case("""
FROM localhost/base AS first
CMD ["inherited"]
FROM first
ENTRYPOINT ["/bin/echo", "it's"]
"""),
    "a command in the shell's form": Case("""
FROM localhost/base
CMD echo "$HOME" first
ENTRYPOINT ["env"]
"""),
    "continued lines": Case(_CONTINUED),
    "CRLF and a byte order mark": Case(b"\xef\xbb\xbf" + _CONTINUED.replace("\n", "\r\n").encode()),
    "another escape character": Case("""# escape=`
FROM localhost/base
ENV FIRST=1 `
    NEXT=1
"""),
}  # fmt: skip
