"""Installed datatypes are found through real entry points, each in a process of its own."""

import os
import subprocess
import sys
import textwrap

import pytest

PRELUDE = """
import sys, warnings
import relflow as rf
warnings.simplefilter("always")
warnings.showwarning = lambda message, *_: print("warning:", message)

def attempt(name):
    try:
        print(rf.datatype(name).__module__)
    except rf.PluginError as error:
        print("error:", error)
"""


def defines(name):
    return f"""
import relflow as rf
extension = rf.Extension({name!r}, (int,))
@extension.register
class Request(rf.RequestBase):
    type: str = {name!r}
"""


HOOK = """
import relflow as rf
@rf.hookimpl
def {hook}(name):
    if name == "hooked":
        from {home} import extension
        return extension
"""
MODULES = {
    "signed": defines("signed_scalar"),
    "shadow": defines("model"),
    "first": defines("contested"),
    "second": defines("contested"),
    "broken": defines("broken") + defines("twin") + "raise ImportError('no libfoo')",
    "misnamed": defines("other_name"),
    "front": "from back import extension",
    "back": defines("forwarded"),
    "hooks": HOOK.format(hook="relflow_datatype", home="behind"),
    "behind": defines("hooked"),
    "typo": HOOK.format(hook="relflow_datatypes", home="behind"),
}
ENTRIES = {
    "acme-signed": ["signed_scalar = signed", "model = shadow"],
    "acme-first": ["contested = first"],
    "acme-second": ["contested = second"],
    "acme-broken": ["broken = broken", "twin = broken"],
    "acme-odd": ["misnamed = misnamed:extension", "forwarded = front:extension", "hooked = hooks", "typo = typo"],
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    for module, source in MODULES.items():
        (site / f"{module}.py").write_text(source)
    for name, entries in ENTRIES.items():
        folder = site / f"{name.replace('-', '_')}-1.0.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        (folder / "entry_points.txt").write_text("\n".join(["[relflow.datatypes]", *entries]))

    def run(*parts):
        script = "\n".join([PRELUDE, *map(textwrap.dedent, parts)])
        environment = {**os.environ, "PYTHONPATH": str(site)}
        command = [sys.executable, "-c", script]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()

    return run


def test_names_are_listed_without_importing_and_loaded_one_at_a_time(run):
    assert run("""
        watched = {"torch", "relflow_types_builtin", "signed", "shadow", "broken"}
        print({"SignedScalar", "Broken", "Number"} <= set(dir(rf)), watched & set(sys.modules))
        print(rf.SignedScalar is rf.datatype("signed_scalar"), watched & set(sys.modules))
        print(rf.SignedScalar.extension.distribution)
    """) == ["True set()", "True {'signed'}", "acme-signed"]


def test_a_name_of_core_wins_and_the_datatype_stays_reachable(run):
    assert run(defines("mask"), "print(rf.Mask.__module__); attempt('mask'); attempt('model')") == [
        "relflow.schema.mask",
        "__main__",
        "shadow",
    ]


@pytest.mark.parametrize(("before", "after"), [("rf.SignedScalar", ""), ("", "import signed")])
def test_a_script_beats_an_installed_datatype_in_either_order(run, before, after):
    warning, winner = run(before, defines("signed_scalar"), after, "print(rf.SignedScalar.__module__)")
    assert warning.startswith("warning: The datatype 'signed_scalar'")
    assert winner == "__main__"


def test_two_distributions_with_one_name_are_an_error_on_use(run):
    other, unimported, imported = run(
        "attempt('signed_scalar'); attempt('contested'); import first; attempt('contested')"
    )
    assert other == "signed"
    assert unimported == imported
    assert imported.startswith("error: acme-first and acme-second each provide")


def test_a_broken_plugin_is_named_each_time_and_spoils_no_other(run):
    *failures, other = run("for name in ('broken', 'broken', 'twin', 'signed_scalar'): attempt(name)")
    assert ["acme-broken failed to load: ImportError: no libfoo" in line for line in failures] == [True] * 3
    assert other == "signed"


def test_an_entry_point_must_lead_to_an_extension_of_its_name(run):
    misnamed, typo = run("attempt('misnamed'); attempt('typo')")
    assert "acme-odd lists the datatype 'misnamed'" in misnamed
    assert "acme-odd" in typo
    assert "unknown hook 'relflow_datatypes'" in typo


def test_an_entry_point_may_lead_to_another_package_or_to_a_hook(run):
    assert run("attempt('forwarded'); attempt('hooked'); print(rf.Forwarded.extension.distribution)") == [
        "back",
        "behind",
        "acme-odd",
    ]
