"""Finding the executable for a call, and running it."""
