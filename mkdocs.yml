site_name: objmod
site_description: Mutable, object-oriented modules for JAX
use_directory_urls: false  # so that site/index.html opens from disk

theme:
  font: false  # the site loads nothing from the network
  features: [content.code.copy, navigation.footer, navigation.sections]

nav:
  - Start:
      - Home: index.md
      - tour.md
      - coming-from.md
      - examples.md
  - Guide:
      - modules.md
      - transforms.md
      - randomness.md
      - layers.md
      - training.md
      - replicas.md
      - inspecting.md
      - debugging.md
      - neural-odes.md
      - equations.md
      - checkpoints.md
      - sharding.md
      - exporting.md
  - Look up:
      - errors.md
      - reference.md
      - reference-nn.md
  - Inside:
      - performance.md
      - checks.md
      - architecture.md

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            # The reader cannot see a constructor that is generated from a module's fields.
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            docstring_section_style: list
            filters: ["!^_", "^__call__$"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_overloads: false
            show_source: false
