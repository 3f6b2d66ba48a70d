"""What a request can ask of decoding, and where its defaults come from."""
