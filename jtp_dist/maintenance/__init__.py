"""Commands that look after a workspace: status, rollback and prune."""
