"""`nox -- CORE [SCORING]` lints and tests this package, in one environment that later runs reuse.

CORE is the path or the URL of relflow-core. SCORING is that of relflow-scoring, if it does not lie beside core.

On Linux, pip's default torch is a CUDA build of several gigabytes. For the CPU build, choose "CPU" on the install page
of pytorch.org, and give pip the index URL that it shows: `PIP_EXTRA_INDEX_URL=URL nox -- CORE`.
"""

from pathlib import Path

import nox

nox.options.reuse_venv = "yes"


def install(session: nox.Session) -> None:
    """Core and the scorer come first, from where the caller says, so that pip never looks for them in an index."""
    if len(session.posargs) not in (1, 2):
        session.error("Say where relflow-core is, as a path or a URL: nox -- ../relflow/relflow-core")
    core, *other = (at if "://" in at else Path(session.invoked_from, at).resolve().as_uri() for at in session.posargs)
    if not other and not core.endswith("core"):
        session.error("Say where relflow-scoring is, too: nox -- CORE SCORING")
    scoring = other[0] if other else core.removesuffix("core") + "scoring"
    session.install(f"relflow-core[export,testing] @ {core}", f"relflow-scoring @ {scoring}")
    session.install("--editable", ".[test]", "mypy", "ruff")


@nox.session
def check(session: nox.Session) -> None:
    """Run the conformance suite and this package's other tests, then check style, formatting and types."""
    install(session)
    session.run("python", "-m", "pytest")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy")
