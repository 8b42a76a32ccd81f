site_name: fla_edu
site_description: A workbook of linear attention, from a recurrence to a production Triton kernel
site_url: !ENV [SITE_URL, ""]
extra:
  repository: !ENV [REPO_URL, ""] # with `repo_url`, the theme would call GitHub's API from each reader's browser
hooks: [website/hooks.py]
watch: [notebooks, fla_edu]

nav:
  - Home: index.md
  - Lessons:
      - lessons/00_triton.md
      - lessons/01_linear_attention.md
      - lessons/02_retention.md
      - lessons/16_the_gpu_drawn.md
      - lessons/03_backward.md
      - lessons/17_retention_made_fast.md
      - lessons/04_lightning.md
      - lessons/05_based.md
      - lessons/06_delta_rule.md
      - lessons/07_gated_delta_rule.md
      - lessons/18_delta_rule_made_fast.md
      - lessons/08_per_channel_gates.md
      - lessons/09_kda_and_oja.md
      - lessons/10_path.md
      - lessons/11_path_backward.md
      - lessons/12_packing_and_decoding.md
      - lessons/19_a_whole_layer.md
      - lessons/20_warps_with_jobs.md
      - lessons/13_memories.md
      - lessons/14_across_gpus.md
      - lessons/15_your_own_variant.md
      - lessons/21_any_rank_one_rule.md
  - Beside the lessons:
      - notation.md
      - Glossary: glossary.md
      - debugging.md
      - teaching.md
  - Reference:
      - variants.md
      - conventions.md
      - from_fla.md
      - api.md
      - fused.md
      - serving.md
      - layers.md
      - model.md
      - experiments.md
      - distributed.md
      - transformers.md
      - commands.md
      - benchmarks.md
  - Inside:
      - kernels.md
      - source/index.md
      - extending.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # no fonts from other hosts
  features: [navigation.sections, navigation.footer, content.code.copy, search.highlight, toc.follow]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: blue grey
      toggle: { icon: material/weather-night, name: Switch to dark mode }
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: blue grey
      toggle: { icon: material/weather-sunny, name: Switch to light mode }

markdown_extensions:
  - attr_list
  - md_in_html
  - pymdownx.arithmatex: { generic: true }
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            separate_signature: true
            line_length: 80
            heading_level: 3
            docstring_section_style: list

extra_css: [assets/katex/katex.min.css, assets/site.css]
extra_javascript: [assets/katex/katex.min.js, assets/math.js, assets/reading.js]
