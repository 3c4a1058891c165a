"""Score every source image under every head, and list where heads and labels disagree."""
