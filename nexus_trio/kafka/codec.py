"""Which codecs are installed."""

from aiokafka.codec import has_gzip, has_lz4, has_snappy, has_zstd

__all__ = ["has_gzip", "has_lz4", "has_snappy", "has_zstd"]
