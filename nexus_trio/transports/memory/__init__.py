"""`memory://`: a whole broker in this process, with no thread, on Trio's clock."""

from .broker import MemoryBroker
from .transport import MemoryTransport

__all__ = ["MemoryBroker", "MemoryTransport"]
