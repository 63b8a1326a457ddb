"""The server at which ranks meet, and its clients."""
