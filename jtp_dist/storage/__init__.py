"""Reading and writing files safely: atomic writes, locks, JSON documents, tensors, text and CSV."""
