"""Fast versions of the operations that recurrent steps spend their time in.

Fused are LSTM, GRU and RNN cells, the layers of that name on one step, and `nn.Linear` on `[n, features]` or on
contiguous `[n, steps, features]`:

- On a GPU, cells in float32, bfloat16 and float16. Linear layers in float32 from 32,000 weights, and in 16 bits up to
  4 million weights and 512 rows. They run only inside a CUDA graph, as a launch from Python costs more than torch's.
- On a CPU, both in float32 and bfloat16, from about 2 million multiplications a call.

These run as plain torch:

- GPUs before Ampere, and machines where Triton cannot compile or torch lacks a oneDNN operator.
- float64, autocast, tensor subclasses, projections, and sequences longer than one step.
- Weights that are not parameters, as under pruning, that have changed since their first use, or that are past the
  memory budget.
- On a GPU, layers with over 2,048 inputs and few outputs, which cuBLAS divides better, and layers with a weight that is
  not finite, or in float32 above 1e17.

A cell is one launch in place of three, and its gates never reach memory. A residual is added in its layer's kernel.
Without feedback, at up to 64 rows, a chunk's inputs are multiplied at once, and each step reads only the state's
weights. Tiles are sized for the stage's share of the card, and nothing is tuned at run time. Ampere and Ada run without
`overlap.py` and `eviction.py`. Without a GPU, the tests use Triton's interpreter, and compile for sm80 to sm120.
"""
