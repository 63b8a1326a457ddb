"""What each launcher tells a process, and where its ranks can meet."""
