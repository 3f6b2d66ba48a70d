"""The grammar of a whole reply, in the model's own format: it thinks, and then is held to it."""
