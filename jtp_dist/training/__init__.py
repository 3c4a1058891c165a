"""Training heads on cached features. loop.py is the place to start reading."""
