"""Refuses a name that would give a package that cannot be built or used."""

import re
import sys

NAME = "{{ cookiecutter.name }}"

if not re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", NAME):
    sys.exit(f"{NAME!r} cannot name a datatype. Use lowercase words joined by underscores, such as signed_scalar.")
if NAME in ("branch", "conformance", "core", "data", "embed", "runtime", "scoring", "suite", "tools", "types_builtin"):
    sys.exit(f"{NAME!r} names a part of relflow. Choose another name.")
