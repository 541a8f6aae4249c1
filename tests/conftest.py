"""Settings that make every test quick and repeatable."""

import torch
from hypothesis import HealthCheck, settings

# The tests run in several processes, whose thread pools would otherwise compete for the cores.
torch.set_num_threads(1)

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")
