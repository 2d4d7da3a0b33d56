"""The scheduler's rules. Each is synchronous, is told the time, and only returns decisions."""
