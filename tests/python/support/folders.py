"""Where the tests find the checkout, and what the build made beside the package."""

from pathlib import Path

from gradwire._extension import native

SUPPORT = Path(__file__).parent
TESTS = SUPPORT.parent
CHECKOUT = TESTS.parents[1]
EXAMPLES = CHECKOUT / "examples"
BUILD = Path(native.__file__).parents[2]
