"""What adapters add to a product: two thin matrices that each row chooses for itself."""
