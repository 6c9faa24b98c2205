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
  - Guides: [study.md, layer.md, deploy.md]
  - Models and photos: [models.md, photos.md, detection.md]
  - Fairness: [evaluation.md, found-groups.md, calibration.md, monitoring.md, responsible-use.md]
  - Deployment: [serving.md, gallery.md]
  - Training: [training.md, fine-tuning.md, scaling.md, heads.md, method.md]
  - Reference: [glossary.md, flags.md, python.md, reference.md, limits.md, upgrading.md, architecture.md]
  - Results:
      - results/groups.md
      - results/individuals.md
      - results/rebalancing.md
      - results/evaluation.md
      - results/found-groups.md
      - results/calibration.md
      - results/cohorts.md
      - results/detection.md
      - results/quality.md
      - results/gallery.md
      - results/serving.md
      - results/training.md
      - results/fine-tuning.md
