"""Imports before the forks what torch would otherwise import, slowly, in every worker."""

import torch._dynamo  # noqa: F401
