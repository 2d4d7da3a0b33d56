"""Supervised actors: one task each, nested as nurseries, with memory channels for mailboxes."""
