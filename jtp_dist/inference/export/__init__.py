"""`export`: a release as a folder that is fit to share."""
