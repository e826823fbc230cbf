"""How far one model's predictions are from another's, token by token."""
