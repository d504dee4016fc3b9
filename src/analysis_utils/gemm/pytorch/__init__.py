"""What needs PyTorch, which is optional.

For `analysis-utils measure`, `plan` says what to time, `device` times one matmul, and `measure`
writes the table.
"""
