"""What a build learns of its examples as it writes them, so that `inspect` answers at once."""
