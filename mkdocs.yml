site_name: adllie
use_directory_urls: false  # so that the site opens from disk
theme:
  name: readthedocs
  highlightjs: false  # it loads from a CDN
validation:
  omitted_files: warn
  anchors: warn
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/reference.py]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false  # parse the source; importing it would load torch
            docstring_style: null
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
nav:
  - index.md
  - Usage: [install.md, photos.md, raw.md, video.md, ui.md, calibration.md, datasets.md, finetune.md, training.md, own-network.md, pytorch.md, metrics.md, robustness.md, ablations.md, paper.md]
  - Reference: [commands.md, keys.md, options.md, networks.md, method.md, formats.md, reliability.md, api.md]
  - Measurements: [results.md, defence-study.md, speed.md]
  - Development: [architecture.md, add-a-backbone.md, selective-scan.md]
