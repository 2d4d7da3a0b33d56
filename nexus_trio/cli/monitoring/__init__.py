"""Telling others how the workers are: HTTP, Prometheus, systemd and OpenTelemetry."""
