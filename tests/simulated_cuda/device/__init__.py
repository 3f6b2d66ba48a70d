"""Four strict CUDA devices for the CPU build of torch.

A device tensor is a plain `torch.Tensor` on `cuda:N` whose bytes lie in host memory. Work runs at
once, on the CPU, after a check of the rules that a GPU would enforce or punish.

    gpu.py        each GPU's state, its log of launches and waits, and `Fault`
    memory.py     device tensors, pinned tensors and garbage
    graphs.py     launching work, capturing it and replaying it
    copies.py     copies between the host and a GPU
    operators.py  torch's operators
    launches.py   Triton's kernels
    nccl.py       collectives
    runtime.py    `torch.cuda`, and the other functions that take a device

Streams do not run side by side, and there is no allocator, no CUDA arithmetic and no time. This
folder uses private names of torch and Triton freely, and knows nothing of Shoal.
"""


def install():
    """This cannot be undone. TRITON_INTERPRET=1 must have been set before Triton was imported."""
    import torch._dynamo  # noqa: F401  (on import it inspects functions that are replaced below)

    from tests.simulated_cuda.device import launches, nccl, operators, runtime

    for part in runtime, operators, launches, nccl:
        part.install()
