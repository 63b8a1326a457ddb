"""What async services are built from: scopes, served calls and channels."""
