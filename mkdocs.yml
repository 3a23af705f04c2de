site_name: opegym
site_description: What a policy is worth before you run it.
strict: true
# So that the pages also open straight from the disk.
use_directory_urls: false

nav:
  - Start: index.md
  - Averages and verdicts: ideas.md
  - Tutorials:
      - A CSV file to a better policy: tutorials/csv.md
      - A table of visits to a regime: tutorials/visits.md
      - An SB3 run to its best checkpoint: tutorials/checkpoints.md
      - A confounded log: tutorials/confounded.md
      - A new estimator to the leaderboard: tutorials/estimator.md
  - Get a log:
      - Your own logs: your-own-logs.md
      - Recording: recording.md
      - Large logs: large-logs.md
  - Ask a question:
      - Target policies: policies.md
      - Doses, slates and many items: actions.md
      - Decisions: decisions.md
      - Improving a policy: improving.md
  - Understand the answer:
      - Warnings and premises: warnings.md
      - Choosing a method: methods.md
  - Handle a hard log:
      - Several steps with features: several-steps.md
      - Control tasks: simulator.md
      - A learner's log: adaptive.md
      - Hidden state: hidden-state.md
      - Bandits: bandits.md
  - Extend opegym:
      - Your own models: your-own-models.md
      - Your own estimator: your-own-estimator.md
      - The benchmark: benchmark.md
  - Reference:
      - API: api.md
      - Commands: commands.md
      - Environments: environments.md
      - How files are read: reading.md
      - Log format: log-format.md
      - Measured figures: figures.md
      - The research: papers.md
      - Architecture: architecture.md

theme:
  name: material
  # Otherwise each page would fetch its fonts from Google.
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, toc.integrate]
extra_css: [style.css]

markdown_extensions:
  - pymdownx.highlight:
      pygments_lang_class: true
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

hooks: [manual/hooks.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [app, agents, envs, evaluators, core]
          options:
            docstring_style: numpy
            # Keywords that arrive through ** are documented by name. test_docstrings.py checks them.
            docstring_options: { warn_unknown_params: false }
            docstring_section_style: list
            preload_modules: [opegym_agents, opegym_core, opegym_envs, opegym_evaluators]
            heading_level: 3
            inherited_members: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
