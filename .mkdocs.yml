# The manual as a site. `nox -s docs` builds it into build/site.
site_name: nexus-trio
site_description: The message-worker runtime for Trio
site_dir: build/site
strict: true
use_directory_urls: false # so that the pages open from a folder, with no server

theme:
  name: material
  font: false # web fonts would come from another host
  features: [content.code.copy, navigation.footer, navigation.indexes, navigation.sections]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: {icon: material/weather-night, name: Switch to dark mode}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: {icon: material/weather-sunny, name: Switch to light mode}

hooks: [docs/.site/hooks.py]
extra_css: [style.css]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [griffe_sphinx] # reads the `#:` comments of attributes
            filters: ["!^_", "^__(init|aiter|await)__$"]
            inherited_members: true
            line_length: 80
            merge_init_into_class: true
            preload_modules: [aiokafka]
            separate_signature: true
            show_if_no_docstring: true
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

markdown_extensions:
  - pymdownx.highlight:
      pygments_lang_class: true
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 2

validation:
  absolute_links: warn
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn

not_in_nav: /source/

nav:
  - Home: index.md
  - Write a worker:
      - Your first worker: quickstart.md
      - Handlers: handlers.md
      - asyncio handlers: asyncio.md
      - Messages: messages.md
      - Middleware: middleware.md
  - Send to it:
      - Sending from an application: sending.md
      - Schedules, unique messages and replies: schedules.md
  - Handle failures:
      - Failures and retries: failures.md
      - Exactly once: exactly-once.md
      - Delivery guarantees: guarantees.md
  - Choose a broker:
      - Choosing a broker: transports.md
      - SQLite: sqlite.md
      - PostgreSQL: postgresql.md
      - Redis: redis.md
      - RabbitMQ: rabbitmq.md
      - Kafka: kafka.md
  - Test it:
      - Testing: testing.md
  - Run it:
      - Deployment: deployment.md
      - On call: on-call.md
  - Switch to it:
      - Coming from Celery: celery.md
      - Coming from Symfony: symfony.md
      - Coming from Nexus: nexus.md
  - Go further:
      - Actors: actors.md
      - The Kafka client: kafka-client.md
      - Course:
          - course/index.md
  - Look it up:
      - Glossary: glossary.md
      - Names and settings: reference.md
      - The command: command.md
      - API:
          - nexus_trio: api/nexus_trio.md
          - nexus_trio.testing: api/nexus_trio.testing.md
          - nexus_trio.kafka: api/nexus_trio.kafka.md
      - Changelog: changelog.md
  - Look inside:
      - Architecture: architecture.md
      - Benchmarks: benchmarks.md
      - Contributing: contributing.md
