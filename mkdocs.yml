site_name: policyhead
site_description: Rollouts to log-probabilities, GRPO-family losses and gradients

nav:
  - index.md
  - install.md
  - Guides:
      - sampling.md
      - memory.md
      - update.md
      - trainers.md
      - train.md
      - distillation.md
      - recipes.md
      - drop-ins.md
      - migrating.md
      - custom-objective.md
  - Concepts:
      - logprobs.md
      - objectives.md
      - normalisation.md
      - performance.md
      - performance-head.md
      - architecture.md
  - API reference:
      - api.md
      - api-objectives.md
      - api-trainers.md
      - api-compat.md

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

hooks: [scripts/docs_links.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            allow_inspection: false  # reads the source, so the build needs no torch
            docstring_section_style: list
            extensions: [scripts/docs_api.py]
            filters: public
            line_length: 80
            members_order: __all__
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
