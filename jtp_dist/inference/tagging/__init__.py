"""`predict`: from pictures to their tags, as a stream on rank 0."""
