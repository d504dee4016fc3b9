"""Does it fit? `of_config` and `of_module` each describe a `Job`.

`search` finds the changes and the micro-batches that suit a job, and `verdict` words them.
"""
