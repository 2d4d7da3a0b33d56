"""The simulator, turned on nexus-trio itself. `scenario.py` is the place to start reading."""
