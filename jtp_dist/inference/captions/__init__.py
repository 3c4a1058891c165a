"""`predict --write captions`: predicted tags added to the caption files beside the images."""
