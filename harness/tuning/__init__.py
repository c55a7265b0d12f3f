"""Find the highest valid Server rate, and the best engine settings."""
