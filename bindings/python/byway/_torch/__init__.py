"""The `torch.distributed` back end. `_byway_torch` registers it."""
