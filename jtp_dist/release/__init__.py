"""Releases: deciding, publishing and reporting."""
