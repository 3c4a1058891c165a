"""The manifest: its settings, and the reader of its YAML."""
