"""The commands that look at a queue or change it: `stats`, `peek`, `purge`, `pause`, `resume`."""
