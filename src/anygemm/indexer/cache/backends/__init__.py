"""One back end a folder or module."""
