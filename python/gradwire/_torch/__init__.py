"""Every use of torch's private API, and every patch of torch.

scripts/check_layers.py refuses them in other modules, apart from the redirection that `install()`
does. tests/python/torch_internals has a test for each assumption that these modules make.
"""
