"""The errors and warnings that occamgp raises."""


class InputError(ValueError):
    """Data, an option or a file cannot be used. The message names the cause and the remedy."""


class ModelFileError(InputError):
    """A model file is missing, damaged, or written by a newer release."""


class NumericalError(ArithmeticError):
    """A factorisation or solve broke down. Caught inside the package; users never see it."""


class RankError(RuntimeError):
    """A fit that several processes share cannot go on."""
