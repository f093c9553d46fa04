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
            members: false  # unless an entry selects some
            members_order: source
            merge_init_into_class: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
nav:
  - index.md
  - install.md
  - Tutorials: [own-network.md, pytorch.md]
  - How-to: [photos.md, raw.md, video.md, ui.md, calibration.md, finetune.md, datasets.md, training.md, robustness.md, ablations.md, paper.md, add-a-backbone.md]
  - Reference: [commands.md, options.md, keys.md, api.md, networks.md, results.md, tone-mapping.md, metrics.md, formats.md]
  - Background: [method.md, defence-study.md, speed.md, selective-scan.md, architecture.md]
