"""Sampling through stock vLLM servers, over HTTP. vLLM itself is never imported."""

from trueup.sampling.vllm.ahead import Ahead
from trueup.sampling.vllm.needs import Needs, check_servers
from trueup.sampling.vllm.sampler import VllmSampler

__all__ = ["Ahead", "Needs", "VllmSampler", "check_servers"]
