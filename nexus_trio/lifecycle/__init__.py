"""Recycling a worker before it grows too old or too large."""
