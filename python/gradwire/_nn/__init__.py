"""The parts of `gradwire.nn.RemoteModule`."""
