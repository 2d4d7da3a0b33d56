"""`--processes`: a parent that keeps so many worker processes consuming."""
