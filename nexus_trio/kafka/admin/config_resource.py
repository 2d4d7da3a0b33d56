"""What `describe_configs` and `alter_configs` take."""

from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

__all__ = ["ConfigResource", "ConfigResourceType"]
