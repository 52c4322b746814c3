"""The parts of `gradwire.optim.DistributedOptimizer`."""
