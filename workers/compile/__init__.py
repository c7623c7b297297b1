"""Making a model faster without changing it: fused kernels, and taking many steps in one call.

The engine sees only `TracedStep`, in `step.py`: a step that takes a whole chunk in one call.

1. `trace.py` records the step's ATen operations at two batch sizes, which gives a graph for any size. It holds the
   casts of autocast, and on a CPU torch's checks of values. A batch in which one fails runs again as it is written.
2. `fission.py` finds the cycles of state. Each becomes a loop over time, and the rest runs once a chunk.
3. `program.py` cuts the runs of small operations into pieces. Cells and linear layers go to `kernels/`, by `fuse.py`.
4. `compiler.py` loads each piece from the cache, or has another process compile it. Until then, `graph.py` interprets
   it. On a GPU, the stage then captures its graphs again.
"""
