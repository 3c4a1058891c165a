"""Plan, extract, train and gather."""
