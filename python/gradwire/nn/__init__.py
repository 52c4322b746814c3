"""Modules that live on other workers."""

from gradwire.nn._remote_module import RemoteModule, named_parameter_rrefs, parameter_rrefs

__all__ = ["RemoteModule", "named_parameter_rrefs", "parameter_rrefs"]
