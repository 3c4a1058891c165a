"""report.html: the page, its templates and its thumbnails."""
