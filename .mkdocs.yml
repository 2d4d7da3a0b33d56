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

hooks: [docs/.site/hooks.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            filters: ["!^_", "^__(init|aiter|await)__$"]
            inherited_members: true
            line_length: 80
            merge_init_into_class: true
            preload_modules: [aiokafka]
            separate_signature: true
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

markdown_extensions:
  - pymdownx.highlight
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
  - Quickstart: quickstart.md
  - How-tos:
      - Handlers: handlers.md
      - Sending from an application: sending.md
      - asyncio handlers: asyncio.md
      - Exactly once: exactly-once.md
      - Schedules, unique messages and replies: schedules.md
      - Middleware: middleware.md
      - Messages: messages.md
      - Actors: actors.md
      - Testing: testing.md
      - SQLite: sqlite.md
      - PostgreSQL: postgresql.md
      - Kafka: kafka.md
      - Redis: redis.md
      - RabbitMQ: rabbitmq.md
      - The Kafka client: kafka-client.md
      - Deployment: deployment.md
      - On call: on-call.md
      - Coming from Symfony: symfony.md
  - Course:
      - course/index.md
  - Reference:
      - Names and settings: reference.md
      - The command: command.md
      - Transports: transports.md
      - API:
          - nexus_trio: api/nexus_trio.md
          - nexus_trio.testing: api/nexus_trio.testing.md
          - nexus_trio.kafka: api/nexus_trio.kafka.md
      - Changelog: changelog.md
  - Discussion:
      - Delivery guarantees: guarantees.md
      - Architecture: architecture.md
      - Coming from Nexus: nexus.md
      - Benchmarks: benchmarks.md
