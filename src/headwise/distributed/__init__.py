"""Attention over a sequence that is spread over the ranks of a `torch.distributed` group."""

from headwise.core.errors import needs_extra as _needs_extra

with _needs_extra("torch"):
    from headwise.distributed.entry import attention
    from headwise.distributed.sharding import shard, unshard

__all__ = ["attention", "shard", "unshard"]


def __dir__() -> list[str]:
    return __all__
