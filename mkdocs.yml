# `make docs` builds the manual into site/. It opens from disk, and loads nothing from a network.
site_name: lface-tf
use_directory_urls: false
exclude_docs: "*.py*"
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/fence_examples.py]
            docstring_options: {warn_missing_types: false}
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            separate_signature: true
            show_signature_annotations: true
            merge_init_into_class: true
            members_order: source
            filters: ["!^_"]
nav:
  - index.md
  - Deploy: [deploy.md, models.md, photos.md, audit.md, calibration.md, serving.md, gallery.md, responsible-use.md]
  - Train: [training.md, fine-tuning.md, study.md, scaling.md, arcface-torch.md, layer.md, method.md]
  - Reference: [results.md, flags.md, python.md, reference.md, limits.md, upgrading.md, architecture.md]
