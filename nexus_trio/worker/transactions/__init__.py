"""Work on the program's own database connection, inside its own transaction."""
