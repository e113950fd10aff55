site_name: rampup
site_description: Make a training prototype many times faster, and show that its quality held.
strict: true
exclude_docs: |
  hooks/
hooks:
  - docs/hooks/reference.py
  - docs/hooks/repository.py
watch: [src/rampup/cli, src/rampup/recipe]

theme:
  name: material
  font: false # The pages ask no other server for anything.
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

plugins: [search]
extra_css: [manual.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: |
  /repository/

nav:
  - Start:
      - Overview: index.md
      - installing.md
  - Tutorials:
      - first-search.md
      - laptop-to-slurm.md
  - Bring your model:
      - scripts.md
      - trainers.md
      - workloads.md
      - jax.md
      - frameworks.md
  - Guides:
      - no-gain.md
      - long-prototype.md
      - out-of-memory.md
      - hangs.md
      - own-code.md
      - using.md
      - own-technique.md
      - trackers.md
      - bench.md
  - Data:
      - data.md
      - images.md
      - loader.md
      - streaming.md
      - buckets.md
  - Built-in models:
      - models.md
      - ncf.md
      - sessions.md
  - Reference:
      - commands.md
      - recipes.md
      - techniques.md
      - runs.md
      - faults.md
      - clusters.md
      - gpus.md
  - Background:
      - scale.md
      - reuse.md
      - figures.md
      - alternatives.md
      - architecture.md
