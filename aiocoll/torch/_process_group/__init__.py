"""The torch.distributed backend "aiocoll"."""
