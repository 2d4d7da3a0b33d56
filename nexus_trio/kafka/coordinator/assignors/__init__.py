"""Partition assignors, under the names that aiokafka gives them."""
