"""`NPUGraph`: operator calls are recorded with the memory that they read and write, and replayed on that memory."""
