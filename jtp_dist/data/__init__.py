"""The user's data: sources, labels, images and splits."""
