"""From the rows of a table to the images that they label."""
