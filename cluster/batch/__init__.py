"""`shoal batch`: a file in OpenAI's batch format, run through the HTTP routes."""
