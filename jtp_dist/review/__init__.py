"""The review page: correct labels and grow new tags in a browser. docs/review.md describes it."""
