"""`nox -- CORE` lints and tests this package. CORE is the path or the URL of relflow-core."""

from pathlib import Path

import nox

nox.options.reuse_venv = "yes"


def install(session: nox.Session, *tools: str) -> None:
    """Core comes first, from where the caller says, so that pip never looks for it in an index."""
    if len(session.posargs) != 1:
        session.error("Say where relflow-core is, as a path or a URL: nox -- ../relflow/relflow-core")
    (core,) = session.posargs
    url = core if "://" in core else Path(session.invoked_from, core).resolve().as_uri()
    session.install(f"relflow-core[testing] @ {url}")
    session.install("--editable", ".[test]", *tools)


@nox.session
def conformance(session: nox.Session) -> None:
    """Run the conformance suite and this package's other tests."""
    install(session)
    session.run("python", "-m", "pytest")


@nox.session
def lint(session: nox.Session) -> None:
    """Check style, formatting and types."""
    install(session, "mypy", "ruff")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy")
