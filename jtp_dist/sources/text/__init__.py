"""From the text of a caption or a cell to its labels."""
