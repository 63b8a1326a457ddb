"""CUDA arrays and streams, for every backend. Imported only once a program uses a GPU."""
