"""How the ranks of one replica talk: shared memory on one CPU host, else torch.distributed."""
