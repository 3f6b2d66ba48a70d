"""The pool of blocks: what each kind of layer keeps there, and how large it can be."""
