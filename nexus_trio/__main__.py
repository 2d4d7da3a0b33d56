"""`python -m nexus_trio` is the `nexus-trio` command."""

from .cli import run

if __name__ == "__main__":
    run()
