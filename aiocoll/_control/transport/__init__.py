"""Addresses, encrypted sockets, and the messages that they carry."""
