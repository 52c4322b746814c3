"""`gradwire demo`: a language model that is split between a trainer and a parameter server."""
