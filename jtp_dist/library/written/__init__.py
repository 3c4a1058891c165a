"""The tags that `predict` wrote into captions. With them taken out, a caption is what its owner made it."""
