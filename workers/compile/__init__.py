"""Making a model faster without changing it: fused kernels, and taking many steps in one call."""
