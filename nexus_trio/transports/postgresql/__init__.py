"""A queue in PostgreSQL. Its rules are the functions in `sql/`, and the rest calls them."""
