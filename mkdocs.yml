site_name: tasnir-a2d2
theme: readthedocs
use_directory_urls: false  # so that site/index.html works without a server
extra_css: [style.css]
nav:
  - Overview: index.md
  - Start:
      - installing.md
      - getting-data.md
  - Look at the data:
      - browsing.md
      - selecting.md
      - checking.md
  - Use other tools:
      - exports.md
      - scoring.md
  - Train and deploy:
      - baselines.md
      - vis-nir.md
      - fusion.md
      - deployment.md
  - Work with drives:
      - drives.md
      - mapping.md
  - Reference:
      - commands.md
      - conventions.md
      - a2d2.md
      - pack-format.md
      - api.md
      - performance.md
      - architecture.md
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            preload_modules: [devkit, baselines]
            show_source: false
            show_root_heading: true
            show_root_full_path: false
            show_bases: false
            show_labels: false
            merge_init_into_class: true
            show_if_no_docstring: true
            show_signature_annotations: true
            inherited_members: true
            members_order: source
            heading_level: 3
            filters: ["!^_"]
