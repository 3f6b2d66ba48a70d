"""What the Responses and Messages dialects share: turns are lists of typed blocks, both ways."""
