"""All sources as one library: hashes, the catalog, corrections and splits."""
