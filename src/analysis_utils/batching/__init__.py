"""A report for each of many runs, and an index of them."""
