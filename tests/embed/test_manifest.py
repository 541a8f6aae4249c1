"""Each rule of a manifest has an error that gives the key's path."""

import copy
import re
from pathlib import Path

import pytest
import yaml

from relflow_embed import ManifestError, compile_manifest
from relflow_embed.manifest.spec import Compute, ObservationOutput, ParquetOutput, QdrantOutput, Runtime

TEXT = """\
drtml: 4
step: songs
execution: {entry: "relflow_embed:run_embed_train"}
params:
  compute: {embedding_method: sgns_v1, embed_kinds: [song]}
inputs:
  p:
    path: data/p.parquet
    columns: {k: string, a: int64, b: int64, n: float64, s: string, v: string}
    group_by: [k, a, b, s, v]
    sum_columns: [n]
  c: {path: c.parquet, columns: {t: int32, n: int64}, group_by: [t], sum_columns: [n]}
outputs:
  out: {kind: vector_vocab, uniq: t, backend: parquet, path: out.parquet}
  log: {kind: observation, backend: postgres, dsn_env: DSN, table: log}
embed_train:
  train_pairs:
    dataset: p
    group_column: k
    group_exclude_values: [advert]
    center_column: a
    context_column: b
    count_column: n
    pair_source_column: s
    policy_version_column: v
    policy_version: 1.10
  vocab_counts: {dataset: c, token_column: t, count_column: n}
  observation_dataset: log
"""
QDRANT = "outputs.out={kind: vector_vocab, uniq: t, backend: qdrant, collection: songs, %s}"


@pytest.fixture
def path(tmp_path):
    (tmp_path / "m.drtml").write_text(TEXT)
    return tmp_path / "m.drtml"


def test_defaults_are_filled_in_and_paths_follow_the_file(path):
    spec = compile_manifest(path)
    assert spec.compute == Compute(("song",))
    assert spec.runtime == Runtime(spec.runtime.run_id) != compile_manifest(path).runtime
    assert spec.pairs.path == path.parent / "data/p.parquet"
    assert (spec.pairs.exclude, spec.pairs.source_column, spec.pairs.policy_column) == (("advert",), "s", "v")
    assert spec.output == ParquetOutput("t", path.parent / "out.parquet")
    assert spec.observations == ObservationOutput("DSN", "log")


def test_every_setting_reaches_the_spec(path):
    spec = compile_manifest(
        path,
        [
            "params.compute={embedding_method: sgns_v1, embed_kinds: [song, advert], embed_dim: 2, embed_epochs: 3,"
            " embed_negative_samples: 4, embed_seed: 6, embed_subsample: 0, embed_learning_rate: 0.5,"
            " embed_min_token_count: 1, embed_ray_max_inflight: 8}",
            "compute.min_token_count=7",
            "runtime={run_id: r, parallelism: {backend: ray, workers: 2}, ray: {address: auto}}",
            "runtime.prometheus={host: localhost, port: 9000}",
            "runtime.streaming={pending_per_worker: 3, observation_q_max: 4, worker_metrics_q_max: 5}",
            "execution.entry=drtoller.framework.processing.embed_train.run:run_embed_train",
            QDRANT % "url: 'http://localhost:6333', api_key_env: KEY",
        ],
    )
    assert spec.compute == Compute(("song",), 2, 3, 4, 6, 0, 0.5, 7, 8)
    assert spec.runtime == Runtime(
        "r", "ray", 2, "auto", "localhost", 9000, 3, 4, 5, 300, path.parent / "songs.checkpoint"
    )
    assert spec.output == QdrantOutput("t", "songs", None, "http://localhost:6333", "KEY")


def test_the_settings_of_updates_and_checkpoints_reach_the_spec(path):
    compute = {"update_learning_rate": 0.5, "max_updates": 1e9, "score_offset": 2, "negative_power": 0.5}
    runtime = "{run_id: r, checkpoint: {seconds: 7, path: c}, ray: {max_restarts: 0}, prometheus: %s}"
    overrides = [f"compute.embed_{name}={value}" for name, value in compute.items()]
    overrides += ["runtime=" + runtime % "{port: 1, wait_seconds: 9}", "embed_train.start_from=out.parquet"]
    spec = compile_manifest(path, overrides)
    assert spec.compute == Compute(("song",), **compute)
    assert spec.start_from == spec.output.path
    assert spec.runtime == Runtime(
        "r",
        prometheus_port=1,
        prometheus_wait_seconds=9,
        checkpoint_seconds=7,
        checkpoint_path=path.parent / "c",
        ray_max_restarts=0,
    )


def test_the_schema_and_not_yaml_gives_a_value_its_type(path):
    spec = compile_manifest(path, ["compute.embed_kinds=[no]", "runtime.run_id=007", "compute.embed_subsample=1e-3"])
    assert (spec.compute.kinds, spec.runtime.run_id, spec.pairs.policy_version) == (("no",), "007", "1.10")
    assert spec.compute.subsample == 0.001


def test_a_mapping_is_left_unchanged_and_its_paths_follow_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tree = yaml.safe_load(TEXT)
    before = copy.deepcopy(tree)
    assert compile_manifest(tree, ["inputs.c.path=d"]).counts.path == tmp_path / "d"
    assert tree == before
    tree["params"]["compute"]["embed_dim"] = True
    with pytest.raises(ManifestError, match="embed_dim: is True"):
        compile_manifest(tree)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("drtml=3", "drtml: is '3'"),
        ("execution.entry=os:getcwd", "execution.entry: is 'os:getcwd'"),
        ("compute.embed_dims=3", "params.compute.embed_dims: is not a known key. Did you mean embed_dim?"),
        ("compute.embed_dim=0", "params.compute.embed_dim: is '0'. It must be greater"),
        ("compute.embed_subsample=nan", "params.compute.embed_subsample: is 'nan'"),
        ("compute.embedding_method=glove", "params.compute.embedding_method: is 'glove'. It must be 'sgns_v1'"),
        ("compute.embed_kinds=[]", "params.compute.embed_kinds: includes 0"),
        ("compute.embed_kinds=[advert]", "params.compute.embed_kinds: includes 0"),
        ("compute.embed_kinds=[a, b]", "params.compute.embed_kinds: includes 2"),
        (
            "compute={embedding_method: sgns_v1, embed_kinds: [a], min_token_count: 1, embed_min_token_count: 2}",
            "min_token_count: contradicts",
        ),
        ("runtime.parallelism.workers=2", "params.runtime.parallelism.workers: inprocess has one"),
        ("runtime.prometheus.host=localhost", "params.runtime.prometheus.port: is missing"),
        ("runtime.prometheus.wait_seconds=5", "params.runtime.prometheus.port: is missing"),
        ("runtime.checkpoint.path=.", "params.runtime.checkpoint.path: is a folder"),
        ("runtime.checkpoint.path=out.parquet", "params.runtime.checkpoint.path: would overwrite"),
        ("runtime.checkpoint.path=c.parquet", "params.runtime.checkpoint.path: would overwrite"),
        ("compute.embed_max_updates=0", "params.compute.embed_max_updates: is '0'"),
        ("runtime.streaming.observation_q_max=0", "params.runtime.streaming.observation_q_max: is '0'"),
        ("embed_train.vocab_counts={}", "embed_train.vocab_counts.dataset: is missing"),
        ("embed_train.train_pairs.dataset=q", "embed_train.train_pairs.dataset: there is no inputs.q"),
        ("embed_train.train_pairs.center_column=z", "train_pairs.center_column: 'z' is not declared"),
        ("embed_train.train_pairs.context_column=a", "train_pairs.context_column: 'a' is already"),
        ("embed_train.train_pairs.policy_version=", "train_pairs.policy_version: is missing"),
        ("embed_train.observation_dataset=out", "embed_train.observation_dataset: 'out' is not"),
        ("embed_train.observation_dataset=", "outputs.log: nothing writes"),
        ("inputs.p.columns.a=integer", "inputs.p.columns.a: 'integer' is not an Arrow type"),
        ("inputs.p.columns.a=string", "inputs.p.columns.a: is string, but"),
        ("inputs.p.columns.n=string", "inputs.p.columns.n: the count_column cannot"),
        ("inputs.p.group_by=[k, a, b, v]", "inputs.p.group_by: lacks 's'"),
        ("inputs.c.group_by=[t, n]", "inputs.c.group_by: has 'n'"),
        ("inputs.c.group_by=[t, z]", "inputs.c.group_by: 'z' is not declared"),
        ("inputs.c.sum_columns=[]", "inputs.c.sum_columns: must be"),
        ("outputs={}", "outputs: 0 have"),
        ("outputs.more={kind: vector_vocab, backend: parquet}", "outputs: 2 have"),
        ("outputs.out.uniq=", "outputs.out.uniq: is missing"),
        ("outputs.out.uniq=vector", "outputs.out.uniq: a snapshot has its own"),
        ("outputs.out.table=t", "outputs.out.table: means nothing"),
        ("outputs.out.path=data/../c.parquet", "outputs.out.path: would overwrite"),
        ("outputs.out.path=m.drtml", "outputs.out.path: would overwrite the manifest"),
        ("inputs.p.path=.", "part of, inputs.p.path"),
        ("inputs.p.path='*.parquet'", "part of, inputs.p.path"),
        ("inputs.p.path='**/*.parquet'", "part of, inputs.p.path"),
        (QDRANT % "", "outputs.out: needs one of path"),
        (QDRANT % "url: localhost", "outputs.out.url: must start"),
        (QDRANT % "path: q, api_key_env: KEY", "outputs.out.api_key_env: goes only"),
        ("outputs.log.backend=parquet", "outputs.log: The backend parquet cannot"),
        ("outputs.log.dsn_env=postgresql://me@db", "outputs.log.dsn_env: is not the name"),
        ("outputs.log.table=" + "t" * 64, "outputs.log.table: PostgreSQL cuts"),
        ("step", "is not dotted.key=value"),
        ("step.name=a", "step: has no keys"),
    ],
)
def test_a_broken_rule_names_its_key(path, override, message):
    with pytest.raises(ManifestError, match=re.escape(message)):
        compile_manifest(path, [override])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TEXT + "step: again", "line 29: 'step' appears twice"),
        (
            "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9)),
            "aliases for up to 20,000 values",
        ),
        ("a: &a [*a]", "aliases for up to 20,000 values"),
        ("a: " + "[" * 600, "at most 16 levels"),
        ("a: !!python/object/apply:os.getcwd []", "no tags.*python/object"),
        ("a:\n\tb: 1", "line 2"),
        ("a: caf\xe9", "Save it as UTF-8"),
        ("", "not a mapping"),
    ],
    ids=["repeat", "bomb", "cycle", "deep", "tag", "tab", "latin", "empty"],
)
def test_a_file_that_is_not_plain_yaml_is_refused(path, text, message):
    path.write_text(text, encoding="latin-1")
    with pytest.raises(ManifestError, match=rf"(?s)m\.drtml: .*{message}"):
        compile_manifest(path)


def test_an_alias_stands_for_its_anchor(path):
    path.write_text(TEXT.replace("sum_columns: [n]\n", "sum_columns: &n [n]\n").replace("[n]}", "*n}"))
    assert compile_manifest(path).counts.count_column == "n"


def test_the_example_in_the_reference_compiles():
    page = (Path(__file__).parents[2] / "docs/embed/manifest.md").read_text(encoding="utf-8")
    assert compile_manifest(yaml.safe_load(page.split("```yaml")[1].split("```")[0])).compute == Compute(("song",))
