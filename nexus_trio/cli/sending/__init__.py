"""`send`: checking JSON, and queueing it."""
