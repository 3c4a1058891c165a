"""Attention kernels: the pool's (plain PyTorch, CPU and Triton), and the trunk's."""
