site_name: Aviary
site_dir: build/site
strict: true
hooks: [docs/hooks.py]
exclude_docs: hooks.py
theme:
  name: readthedocs
  highlightjs: false  # It would come from a CDN.
extra_css: [site.css]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - index.md
  - Guides:
      - guides/serve-a-model.md
      - guides/gpu-server.md
      - guides/connect-an-agent.md
      - guides/rag.md
      - guides/many-models.md
      - guides/gateway.md
      - guides/kubernetes.md
  - Models:
      - models.md
      - runners.md
      - tasks.md
      - gateway.md
  - Calling them:
      - api.md
      - clients.md
      - python.md
      - batch.md
  - Running a service:
      - operations.md
      - keys.md
      - security.md
      - monitoring.md
      - deployment.md
      - ray-serve.md
      - troubleshooting.md
  - Reference:
      - reference/model-file.md
      - reference/commands.md
      - reference/http.md
      - reference/metrics.md
  - The project:
      - migrating.md
      - performance.md
      - architecture.md
      - contributing.md
      - changelog.md
