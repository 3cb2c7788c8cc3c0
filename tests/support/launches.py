"""Counts torch's operations that would each launch a kernel on a GPU."""

from torch.utils._python_dispatch import TorchDispatchMode


class Launches(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.count += not operation.is_view
        return operation(*args, **kwargs or {})
