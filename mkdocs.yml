site_name: declaim
site_description: Typed programs over language models
theme:
  font: false
  features: [content.code.copy, navigation.sections]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            merge_init_into_class: true
            members_order: source
            filters: ["!^_"]
            docstring_options: {warnings: false}
markdown_extensions: [pymdownx.superfences, tables]
validation: {omitted_files: warn, anchors: warn}
nav:
  - Start: [index.md, tutorial.md, from-dspy.md]
  - Write: [signatures.md, prompts.md, modules.md, batches.md, tools.md, agents.md]
  - Connect: [models.md, providers.md, local-model.md]
  - Improve: [data.md, evaluation.md, optimizers.md, classifiers.md, finetuning.md, traces.md]
  - Ship: [program-files.md, cli.md, serving.md]
  - Look up: [api.md, performance.md, contributing.md]
