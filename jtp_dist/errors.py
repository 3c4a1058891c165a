"""Errors that reach the user as one message, each with its exit status."""


class JtpDistError(Exception):
    """Something that the user can act on. The message names the cause and the cure."""

    exit_status = 3


class InputError(JtpDistError):
    """Bad input or set-up. Nothing was changed."""

    exit_status = 2


class Stopped(JtpDistError):
    """The work stopped before publishing. The same command goes on from there."""


class Damaged(JtpDistError):
    """A file that we stored is not as we wrote it."""
