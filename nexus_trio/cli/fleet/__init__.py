"""`--processes`: a parent that keeps a number of worker processes consuming."""
