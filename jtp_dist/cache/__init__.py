"""Features on disk: WebDataset shards, keyed by content."""
