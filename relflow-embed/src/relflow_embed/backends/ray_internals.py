"""All that relflow uses of Ray's private names.

The range of Ray's versions in pyproject.toml ends where the tests of this module have run.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from relflow_embed.errors import optional

ray = optional("ray", "ray")


@contextmanager
def on_loopback() -> Iterator[None]:
    """As if RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER had been 0 when this process imported Ray, which read it then."""
    constants = ray._private.ray_constants
    before, constants.ENABLE_RAY_CLUSTER = constants.ENABLE_RAY_CLUSTER, False
    try:
        yield
    finally:
        constants.ENABLE_RAY_CLUSTER = before


@contextmanager
def own_token() -> Iterator[None]:
    """Ray remembers any token that it has used. Inside, it looks for one again, and afterwards forgets that too."""
    tokens = ray._raylet.AuthenticationTokenLoader.instance()
    tokens.reset_cache()
    try:
        yield
    finally:
        tokens.reset_cache()
