"""Finding out what a model does, and refusing one that would run wrongly.

Start-up takes a few steps on made-up input. It compares rows of different ages, in each place in the batch, in a full
batch, and beside extreme values. While the stage runs, a few live rows are stepped alone now and then, and compared
with their batch.

A model whose operations could join rows is also watched. A batch is then checked, before its results leave, whenever a
mask, a single number or the input's range comes out in a new way, or an attribute or a global has changed. A right
model, such as a mixture of experts, soon runs out of new outcomes.
"""
