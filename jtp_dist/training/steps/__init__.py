"""Gradient steps: the optional way to improve a head, and the single-tag trainer's recipe."""
