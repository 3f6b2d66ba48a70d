"""What a deployment asks of Ray itself."""
