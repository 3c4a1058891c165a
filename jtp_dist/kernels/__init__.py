"""The two ragged operations of the training step."""
