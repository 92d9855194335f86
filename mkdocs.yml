site_name: funcopt
site_description: Composable functional optimizers for PyTorch that compile to fused kernels

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]

extra_css: [wide.css]

markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/reference/docstrings.py]
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            show_source: false
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            separate_signature: true
            merge_init_into_class: true
            filters: ["!^_"]

exclude_docs: |
  *.py
  __pycache__/

validation:
  omitted_files: warn
  anchors: warn

nav:
  - Home: index.md
  - Start:
      - getting-started.md
      - concepts.md
      - from-torch-optim.md
      - optimizer.md
      - frameworks.md
      - from-optax.md
  - Guides:
      - compiling.md
      - matrix-optimizers.md
      - recipes.md
      - accumulation.md
      - memory.md
      - sharding.md
      - checkpoints.md
      - checkpoint-format.md
      - private-training.md
      - research.md
      - writing-a-rule.md
  - Reference:
      - stages.md
      - reference/funcopt.md
      - reference/modules.md
  - Project:
      - performance.md
      - architecture.md
