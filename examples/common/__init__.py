"""What several examples share, one job a file."""
