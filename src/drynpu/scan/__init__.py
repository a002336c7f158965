"""`drynpu scan`: what is left to port, read from Python source. Nothing here imports torch or runs the source."""
