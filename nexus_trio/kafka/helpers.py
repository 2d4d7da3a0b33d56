"""aiokafka's helpers."""

from aiokafka.helpers import create_ssl_context

__all__ = ["create_ssl_context"]
