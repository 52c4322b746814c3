"""Every use of the private API of torch, and every patch of torch."""
