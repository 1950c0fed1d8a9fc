"""`snapsplat view`: a local web server that shows a cloud in the browser, on viser."""
