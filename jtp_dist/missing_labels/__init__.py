"""Allow for images that show a tag and lack its label. docs/quality.md explains the method."""
