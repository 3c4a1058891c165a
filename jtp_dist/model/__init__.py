"""The arithmetic of the bases, and their file formats."""
