"""`gradwire run`: starts a script on gradwire, and supervises its processes."""
