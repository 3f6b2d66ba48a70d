"""Images: what each family's processor makes of one, and the tower that encodes it."""
