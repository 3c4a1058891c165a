"""Commands that look after a workspace: status, history, rollback and prune."""
