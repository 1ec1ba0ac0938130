"""vLLM and SGLang as samplers. They are reached over HTTP, so neither is imported or pinned."""

from etude.sampler.remote.sampler import RemoteSampler

__all__ = ["RemoteSampler"]
