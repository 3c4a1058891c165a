"""Allow for images that show a tag and lack its label. docs/missing-labels.md explains the method."""
