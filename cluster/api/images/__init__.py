"""A call's images, from their arrival until the call ends."""
