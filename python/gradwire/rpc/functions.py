"""Decorators for functions that workers call."""

from gradwire.rpc._calls import async_execution

__all__ = ["async_execution"]
