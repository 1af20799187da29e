site_name: FlashEvolve
site_dir: build/site
strict: true
theme:
  name: readthedocs
  highlightjs: false # it would load from the network
extra_css: [site.css]
hooks: [tools/manual/hooks.py]
markdown_extensions:
  - toc: { permalink: "#" }
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: /examples/
nav:
  - README.md
  - Guides:
      - guides/improve-a-prompt.md
      - guides/use-a-judge.md
      - guides/make-it-cheaper.md
      - guides/gate-in-ci.md
      - guides/improve-an-agent.md
      - guides/evolve-a-program.md
      - guides/move-from-gepa.md
      - guides/replay-a-run.md
      - guides/test-a-policy.md
      - guides/embed-in-a-service.md
      - guides/scale-out.md
  - Reference:
      - reference/commands.md
      - reference/python.md
      - reference/output.md
      - reference/log.md
      - reference/spans.md
      - reference/data.md
      - reference/prompts.md
      - reference/scores.md
      - reference/models.md
      - reference/gepa.md
      - reference/ace.md
      - reference/meta-harness.md
      - reference/sandbox.md
      - reference/write-an-algorithm.md
      - reference/write-a-provider.md
  - Explanation:
      - explanation/architecture.md
      - explanation/search.md
      - explanation/guarantees.md
      - explanation/performance.md
  - Project:
      - contributing.md
