"""One module for each command, with `arguments(parser)` and `main(args, world)`, which returns the exit status.

A module is imported only when its command runs, and may import torch only inside `main`.
"""
