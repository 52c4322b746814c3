"""Where the tests find the examples, and what the build made beside the package."""

from pathlib import Path

from gradwire._extension import native

TESTS = Path(__file__).parent
EXAMPLES = TESTS.parents[1] / "examples"
BUILD = Path(native.__file__).parents[2]
