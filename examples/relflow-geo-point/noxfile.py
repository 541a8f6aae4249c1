"""`nox -- CORE` lints and tests this package, in one environment that later runs reuse.

CORE is the path, the wheel or the URL of relflow-core. The other parts of relflow that the tests need lie beside it.

On Linux, pip's default torch is a CUDA build of several gigabytes. For the CPU build, choose "CPU" on the install page
of pytorch.org, and give pip the index URL that it shows: `PIP_EXTRA_INDEX_URL=URL nox -- CORE`.
"""

from pathlib import Path

import nox

nox.options.reuse_venv = "yes"

#: relflow-conformance, and the parts of relflow that it requires.
PARTS = ("core", "data", "runtime", "scoring", "conformance")


def install(session: nox.Session) -> None:
    """relflow comes first, from where the caller says, so that pip never looks for it in an index."""
    if len(session.posargs) != 1 or "core" not in session.posargs[0]:
        session.error("Say where relflow-core is, as a path or a URL: nox -- ../relflow/relflow-core")
    core = session.posargs[0]
    url = core if "://" in core else Path(session.invoked_from, core).resolve().as_uri()
    before, _, after = url.rpartition("core")
    session.install(*(f"relflow-{part} @ {before}{part}{after}" for part in PARTS))
    session.install("--editable", ".[test]", "mypy", "ruff")


@nox.session
def check(session: nox.Session) -> None:
    """Run the conformance suite and this package's other tests, then check style, formatting and types."""
    install(session)
    session.run("python", "-m", "pytest")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy")
