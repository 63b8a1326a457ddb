"""Running a function on several local processes. Importing this package starts nothing."""
