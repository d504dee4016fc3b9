"""A transformer as its config describes it.

`read` fills in what its `families` leave unsaid, `transformer` lists its calls for a `workload`,
and `designs` searches the changes that alter the model.
"""
