"""The failures that callers tell apart."""


class UserError(Exception):
    """Bad input. The message names the file, the place and the fix; the command line exits 2."""


class DamagedError(UserError):
    """A stored thing is not whole, or is not what its place suggests."""


class RetrievalError(Exception):
    """The retriever gave no usable answer, after its retries."""


class TrainingError(Exception):
    """The run cannot go on safely; the command line exits 1."""


class ExtensionError(TrainingError):
    """A function that a setting names raised, or returned something unusable. The actors are still sound."""
