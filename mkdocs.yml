# The manual as a site: python noxfile.py -s docs
# Zensical builds it, and reads this file under MkDocs' name. docs/build_site.py first fills docs_dir.
site_name: relflow
site_description: Neural models trained directly on nested records
docs_dir: build/manual
strict: true
use_directory_urls: false

# The site loads nothing from elsewhere. A font, a repo_url, Mermaid or the offline plugin each would.
theme:
  variant: classic
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: teal
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: teal
extra:
  generator: false
extra_css: [style.css]

validation: {invalid_links: true, invalid_link_anchors: true}

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ["!^_"]
            group_by_category: false
            heading_level: 2
            line_length: 100
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            preload_modules: [relflow_conformance, relflow_data, relflow_runtime]
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            show_symbol_type_heading: true

nav:
  - Home: index.md
  - Tutorials:
      - Quick start in Python: quickstart.md
      - tools/tutorial.md
      - embed/walkthrough.md
      - plugins/tutorial.md
  - Guides:
      - By job:
          - churn.md
          - recommend.md
          - measurements.md
          - deploying.md
      - In production:
          - production.md
          - tools/live.md
          - tools/monitor.md
          - tools/spark.md
      - Embeddings:
          - embed/inputs.md
          - embed/evaluating.md
          - embed/updating.md
          - embed/outputs.md
      - Judging a model:
          - tools/report.md
          - tools/rivals.md
          - tools/backtest.md
      - Training:
          - sklearn.md
          - notebooks.md
          - preprocessing.md
          - weights.md
          - streaming.md
          - distributed.md
          - mutation.md
          - pretraining.md
  - Reference:
      - glossary.md
      - Models:
          - blend.md
          - schema.md
          - masking.md
          - fitting.md
          - output.md
          - vocabularies.md
      - Datatypes:
          - datatypes/boolean.md
          - datatypes/category.md
          - datatypes/cluster.md
          - datatypes/date_parts.md
          - datatypes/elapsed.md
          - datatypes/enum.md
          - datatypes/hash.md
          - datatypes/number.md
          - datatypes/quantile.md
          - datatypes/set.md
          - datatypes/text.md
          - datatypes/time_to_event.md
          - datatypes/vector.md
      - Commands:
          - All commands: tools/commands.md
          - tools/reading.md
          - tools/urls.md
          - tools/databases.md
          - tools/draft.md
          - tools/nest.md
          - tools/known.md
          - tools/infer.md
          - tools/serve.md
          - onnx.md
      - Embeddings:
          - embed/manifest.md
          - embed/backends.md
          - embed/metrics.md
      - Plugins:
          - plugins/contract.md
          - plugins/labels.md
          - plugins/exporting.md
          - conformance.md
      - API:
          - api/relflow.md
          - api/datatypes.md
          - api/tools.md
          - api/scoring.md
          - api/embed.md
          - api/plugins.md
          - api/testing.md
      - The project:
          - architecture.md
          - performance.md
          - proofs.md
          - repository/CONTRIBUTING.md
          - repository/CHANGELOG.md
