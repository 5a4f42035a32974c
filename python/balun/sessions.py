"""What a segment keeps between calls: its specialisations, and the sessions that they share.

One traced graph serves every model of a class, so each set of frozen weights has its own session.
That ends when one of the weights is changed or freed.
"""

import weakref
from typing import Any

import torch
from torch import fx
from torch._guards import TracingContext

from balun import _core

MOST_SPECIALISATIONS = 128


def mark_frozen(graph: fx.Graph) -> None:
    """Mark the inputs that are parameters or buffers, and that the graph does not write to."""
    metadata = TracingContext.get().fw_metadata
    inputs = graph.find_nodes(op="placeholder")
    if metadata is None or len(inputs) != len(metadata.input_info):  # Some have been merged.
        return
    for index in metadata.static_input_indices:
        is_tensor = isinstance(inputs[index].meta.get("val"), torch.Tensor)
        inputs[index].meta["frozen"] = is_tensor and not metadata.input_info[index].mutates_data


def is_frozen(node: fx.Node) -> bool:
    return bool(node.meta.get("frozen"))


def is_watched(weight: torch.Tensor) -> bool:
    """A tensor made in inference mode has no version. Unless it is a parameter, it may be a cache
    that another graph writes to."""
    return not weight.is_inference() or isinstance(weight, torch.nn.Parameter)


class Session:
    def __init__(self, cache: dict[bytes, Any], versions: list[int]) -> None:
        self.handle = _core.session()
        self.cache = cache
        self.versions = versions
        self.keys: dict[bytes, None] = {}  # Oldest first.
        self.watchers: list[object] = []

    def add(self, key: bytes, specialisation: object) -> None:
        self.cache[key] = specialisation
        self.keys[key] = None
        if len(self.keys) > MOST_SPECIALISATIONS:
            self.forget(next(iter(self.keys)))

    def forget(self, key: bytes) -> None:
        self.keys.pop(key, None)
        self.cache.pop(key, None)


class Sessions:
    def __init__(self) -> None:
        self.cache: dict[bytes, Any] = {}  # The specialisations of all of them.
        self.by_addresses: dict[tuple[int, ...], Session] = {}

    def for_weights(self, weights: list[torch.Tensor]) -> Session:
        addresses = tuple(x.data_ptr() for x in weights)
        versions = [0 if x.is_inference() else x._version for x in weights]
        session = self.by_addresses.get(addresses)
        if session is None or session.versions != versions:
            self.end(addresses)
            session = self.by_addresses[addresses] = Session(self.cache, versions)
            session.watchers = [
                weakref.ref(x.untyped_storage(), lambda _: self.end(addresses)) for x in weights
            ]
        return session

    def end(self, addresses: tuple[int, ...]) -> None:
        if session := self.by_addresses.pop(addresses, None):
            for key in list(session.keys):
                session.forget(key)
