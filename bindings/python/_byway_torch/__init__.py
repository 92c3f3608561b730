"""Makes the back end `byway` known to `torch.distributed`.

Every `import torch` runs `register`, through an entry point. So this lies outside the package
`byway`, which is imported only when a program asks for that back end.
"""

from typing import Any


class Plugins(dict[str, Any]):
    """PyTorch's table of third parties' back ends, in which ours is found but not listed.

    Once any is listed, PyTorch 2.13 gives a group such as "cpu:gloo" no default back end.
    """

    def keys(self) -> Any:
        return {name: None for name in self if name != "BYWAY"}.keys()


def create(options: Any, _backend_options: object) -> Any:
    from byway._torch.group import ProcessGroup

    return ProcessGroup(options)


def register() -> None:
    import torch.distributed as dist

    if dist.is_available():
        dist.Backend.register_backend("byway", create, extended_api=True, devices=["cpu", "cuda"])
        if type(getattr(dist.Backend, "_plugins", None)) is dict:
            dist.Backend._plugins = Plugins(dist.Backend._plugins)
