"""The error for mistakes that the user can mend."""


class UserError(Exception):
    """The message names the cause and the remedy. The command line prints it and exits 2."""
