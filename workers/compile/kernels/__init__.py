"""Fast versions of the operations that recurrent steps spend their time in. See docs/kernels.md."""
