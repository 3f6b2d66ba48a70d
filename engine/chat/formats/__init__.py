"""How a model marks up its replies: the description, and the ways to come by one."""
