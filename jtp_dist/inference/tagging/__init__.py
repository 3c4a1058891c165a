"""`predict`: from images to their tags, as a stream on rank 0."""
