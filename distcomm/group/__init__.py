"""`Group`, and what surrounds its calls: start-up, fork and exit."""
