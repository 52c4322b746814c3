# The build writes this module.

TORCH_SERIES: str
