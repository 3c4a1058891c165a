"""Deciding and publishing a release: the gate, each head's metrics, the output files and the page."""
