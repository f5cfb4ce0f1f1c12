"""TorchScript archives, read without PyTorch. Nothing in one is ever executed by Python."""
