"""The `nexus-trio` command."""
