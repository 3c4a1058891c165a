"""What the user has: sources, labels, images and splits."""
