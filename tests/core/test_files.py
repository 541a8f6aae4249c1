"""An output file is whole or absent, and what was in its place keeps its nature."""

import os
import resource
import stat

import pytest

import relflow as rf


def write(path, text="new"):
    with rf.replacing(path) as partial:
        partial.write_text(text)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_failure_leaves_the_earlier_file_and_nothing_else(tmp_path, error):
    def stopped():
        with rf.replacing(tmp_path / "out") as partial:
            partial.write_text("half")
            raise error

    (tmp_path / "out").write_text("old")
    with pytest.raises(error):
        stopped()
    assert {each.name: each.read_text() for each in tmp_path.iterdir()} == {"out": "old"}


@pytest.mark.parametrize("before", [0o600, 0o664, 0o444])
def test_mode_stays_and_nobody_else_can_read_meanwhile(tmp_path, before):
    (tmp_path / "out").touch()
    (tmp_path / "out").chmod(before)
    with rf.replacing(tmp_path / "out") as partial:
        partial.write_text("new")
        assert not (mode(partial) | mode(partial.parent)) & 0o077
    assert (mode(tmp_path / "out"), (tmp_path / "out").read_text()) == (before, "new")


def test_new_file_has_the_usual_mode(tmp_path):
    (tmp_path / "usual").touch()
    write(tmp_path / ("x" * 255))
    assert mode(tmp_path / ("x" * 255)) == mode(tmp_path / "usual")


@pytest.mark.parametrize("dangling", [False, True])
def test_link_stays_and_its_target_is_replaced(tmp_path, dangling):
    (tmp_path / "latest.csv").symlink_to("june")
    if not dangling:
        (tmp_path / "june").write_text("old")
    with rf.replacing(tmp_path / "latest.csv") as partial:
        assert partial.suffix == ".csv"
        partial.write_text("new")
    assert (tmp_path / "latest.csv").is_symlink()
    assert (tmp_path / "june").read_text() == "new"


def test_pipe_is_sent_the_contents(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with os.fdopen(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write(tmp_path / "pipe")
        assert reader.read() == "new"
    assert (tmp_path / "pipe").is_fifo()


def test_file_behind_a_descriptor_is_added_to(tmp_path):
    (tmp_path / "log").write_text("old ")
    with (tmp_path / "log").open("a") as log:
        (tmp_path / "stdout").symlink_to(f"/dev/fd/{log.fileno()}")
        write(tmp_path / "stdout")
    assert (tmp_path / "log").read_text() == "old new"


def test_full_disk_is_named(tmp_path):
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, usual[1]))
    try:
        with pytest.raises(rf.RelflowError, match=r"out cannot be written: File too large\. Free some space"):
            write(tmp_path / "out", "x" * 2000)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["absent/out", ".", "loop"])
def test_place_that_takes_no_file_is_refused(tmp_path, name):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(rf.RelflowError, match="Name a file in a writable folder"):
        write(tmp_path / name)
