"""Point-to-point messages, which advance apart from collectives."""
