"""The process and its machine: ranks, signals, logs, progress, and the device."""
