"""The kernel as the other kind of CPU compiles it. It runs in a process of its own, which imports no torch."""

import os
from unittest import mock


def become(features, cache):
    os.environ["NUMBA_CACHE_DIR"] = cache
    with mock.patch("numba.core.codegen.get_host_cpu_features", return_value=features):
        from relflow_embed.engine import simd
    return simd.LANES


def stepped(table, batch):
    from relflow_embed.engine import sgns

    copy = sgns.aligned(*table.shape)
    copy[:] = table
    return copy, sgns.step(copy, batch)
