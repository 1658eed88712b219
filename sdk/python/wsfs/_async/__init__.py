"""One of the two forms of the client; see generate.py."""
