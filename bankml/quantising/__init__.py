"""What to quantise, and how far: importance, sensitivity and the search for a mix."""
