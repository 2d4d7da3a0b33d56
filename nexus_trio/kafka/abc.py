"""The classes to subclass. Their methods run in Trio."""

from aiokafka.abc import AbstractTokenProvider, ConsumerRebalanceListener

__all__ = ["AbstractTokenProvider", "ConsumerRebalanceListener"]
