import pytest

from relflow.plugins.registry import registry
from tests.core.datatype.scalar import define


@pytest.fixture
def scalar():
    """Defines datatypes that are forgotten when the test ends."""
    names = []

    def defined(**options):
        names.append(f"scalar_{len(names)}")
        return define(names[-1], **options)

    yield defined
    for name in names:
        registry.manager.unregister(name=name)
        registry._scripted.discard(name)
