class BankmlError(Exception):
    """Base of every error that a user's input can cause."""
