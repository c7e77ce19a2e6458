"""A run's folder, and the jobs that fill it."""
