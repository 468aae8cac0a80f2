"""How a rollback, a check or a plan says no. All of these must get past the user's `except Exception`."""


class NotApplicable(BaseException):
    """Raised where running again, or running in this way, would be wrong. Its text is the reason."""


class SideEffect(NotApplicable):
    """Raised in a second run, ahead of an effect that must not happen twice. Its text names the line."""


class StateCorrupted(NotApplicable):
    """Raised where the failed attempt has changed what nothing can restore, so that no outer level may try either."""


class Rehearsed(BaseException):
    """Ends a checked run that has been harmless, but has run compiled code eagerly."""


class NewPath(BaseException):
    """Raised in a run that is not checked, ahead of code that no checked run has executed."""
