"""Kernels or libraries that ran the same shapes: which are rivals, and where each is faster."""
