"""Pickling of the values, code and exceptions that the native module cannot encode itself."""
