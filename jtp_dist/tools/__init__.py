"""Commands that use or maintain what a workspace holds."""
