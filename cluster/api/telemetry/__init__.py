"""What is logged and counted of each request."""
