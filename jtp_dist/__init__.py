"""Train and refresh tag extensions for JTP-3 and Hydra 3.5."""
