"""Where Trio meets other threads."""
