"""From the text of a caption or a cell to its labels. Sources come in through reader.py."""
