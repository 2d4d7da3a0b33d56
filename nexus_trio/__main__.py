"""`python -m nexus_trio` is the `nexus-trio` command."""

from .cli import main

if __name__ == "__main__":
    main(prog_name="nexus-trio")
