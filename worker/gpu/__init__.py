"""What a rank does differently on a GPU: CUDA graphs, pinned copies and a profiled peak."""
