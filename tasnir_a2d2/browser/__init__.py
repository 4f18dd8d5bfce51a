"""The web page of `a2d2 browse`: a local server, and the files in `page/` that it serves."""
