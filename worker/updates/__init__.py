"""New weights for a model that is running: where they come from, and whether they will do."""
