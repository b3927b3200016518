"""Keeping the CPU's allocator from handing memory back between one batch and the next."""

import torch


def keep_freed_memory() -> None:
    """Once glibc has freed one large block, it keeps smaller ones for reuse instead of faulting them in anew."""
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")
