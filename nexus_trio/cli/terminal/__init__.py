"""What the commands print: results, logs, progress bars and the live line's screen."""
