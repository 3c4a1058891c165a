"""One module for each command, with `arguments(parser)` and `main(args, world)`, which returns the exit status.

A module is imported only for its own command, and imports torch only inside `main`.
"""
