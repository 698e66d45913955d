"""The one exception that bad input raises, in every layer."""


class QbenchError(Exception):
    """Bad input. The message names the place, the cause and the remedy."""
