from tests.core.datatype.conftest import scalar  # noqa: F401
