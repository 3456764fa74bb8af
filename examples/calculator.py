"""A tool of your own: `deepcontrol train granite-350m protocol.tools=examples.calculator:calculate ...`

The agent sees the function's name, docstring and annotations. Its arguments are checked before each call.
"""

import operator
from typing import Literal

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def calculate(left: float, operation: Literal["+", "-", "*", "/"], right: float) -> str:
    """Add, subtract, multiply or divide two numbers."""
    return f"{OPERATIONS[operation](left, right):.12g}"
