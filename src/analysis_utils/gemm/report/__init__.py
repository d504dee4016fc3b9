"""A sweep's results in words.

`alignment`, `tiles` and `slowdowns` hold all that is said of each cause, `findings` puts their
findings in order, and `changes` says which size to use instead.
"""
