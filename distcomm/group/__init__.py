"""Groups: starting them, agreeing on calls, running those in order, and ending."""
