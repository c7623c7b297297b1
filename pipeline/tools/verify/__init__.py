"""`stepline verify`: compares the pipeline with a plain loop.

The sample runs twice, and the second pass is checked. Its queries reuse slots that hold the first pass's state, and
join the batch one at a time, so that its rows have different ages. The plain loop rounds the weights to `dtype`, and
casts nothing else down. If the model then raises for mixed types, it widens everything, to float32 and then float64.
So precision that the pipeline's casts lose shows as a difference.

A float's difference is relative to the largest value in its step, or in the median step if that is larger. Up to 8
near ties are followed in each stage of a query, and any number in an `hf:` stage. A model counts as unstable if moving
its weights and input by a rounding error changes its output by at least a quarter of the difference.
"""
