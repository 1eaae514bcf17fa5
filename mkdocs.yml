site_name: curator-exec
site_description: Pipelines that curate text, images and audio, on a laptop or on a cluster.
use_directory_urls: false
exclude_docs: |
  *.py
  !/tutorials/**
  !/tests/**
  __pycache__
hooks: [docs/site_hooks.py]
watch: [README.md, CHANGELOG.md, tutorials]
not_in_nav: /tutorials/*/*
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

theme:
  name: material
  font: false  # The site loads nothing from other hosts.
  features: [content.code.copy, navigation.footer, navigation.tabs, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., backends, stages]
          options:
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_toc_entry: false
            show_source: false

nav:
  - Start:
      - Overview: index.md
      - install.md
      - first-hour.md
      - concepts.md
      - coming-from-nemo-curator.md
      - coming-from-datatrove.md
  - Guides:
      - formats.md
      - download.md
      - filters.md
      - tuning.md
      - dedup.md
      - writing-files.md
      - config.md
      - documents.md
      - writing-a-stage.md
      - sizing-and-resources.md
      - branches.md
      - models.md
      - embedding.md
      - group-and-join.md
      - training-shards.md
      - images.md
      - audio.md
      - pool.md
      - tutorials/README.md
  - Operate:
      - backends.md
      - clusters.md
      - watching-a-run.md
      - failures-and-resume.md
      - storage.md
      - troubleshooting.md
      - performance.md
  - Project:
      - architecture.md
      - writing-a-backend.md
      - stored-formats.md
      - contributing.md
      - CHANGELOG.md
  - Reference:  # docs/site_hooks.py adds the generated pages.
      - stage-library.md
      - settings-by-backend.md
