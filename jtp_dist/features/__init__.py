"""The feature cache: WebDataset shards keyed by image content, and extraction into them."""
