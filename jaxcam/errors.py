"""The exception for invalid input, as opposed to a defect in the program."""


class JaxcamError(ValueError):
    """A file, array or option that cannot be used. The message is one line naming the cause."""
