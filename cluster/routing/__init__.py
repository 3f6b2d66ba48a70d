"""Which replica gets a request. Plain classes with no Ray, shared by the server and simulator."""
