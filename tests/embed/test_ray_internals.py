"""What relflow assumes of Ray's private names. No cluster is started."""

import ray

from relflow_embed.backends import ray_internals


def test_rays_cluster_switch_is_off_inside_and_as_it_was_afterwards():
    constants = ray._private.ray_constants
    before = constants.ENABLE_RAY_CLUSTER
    with ray_internals.on_loopback():
        assert constants.ENABLE_RAY_CLUSTER is False
    assert constants.ENABLE_RAY_CLUSTER is before


def test_a_token_is_looked_up_again_inside_and_forgotten_afterwards(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("RAY_AUTH_TOKEN", raising=False)
    monkeypatch.delenv("RAY_AUTH_TOKEN_PATH", raising=False)
    tokens = ray._raylet.AuthenticationTokenLoader.instance()
    with ray_internals.own_token(), monkeypatch.context() as patch:
        patch.setenv("RAY_AUTH_TOKEN", "a" * 64)
        assert tokens.has_token(ignore_auth_mode=True)
    with ray_internals.own_token():
        assert not tokens.has_token(ignore_auth_mode=True)
