"""Devices, streams and CUDA graphs."""
