"""Whether a kernel is safe to run, and right. An engine binds no kernel of a user without it."""
