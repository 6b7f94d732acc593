"""Lets torchrun's ranks find each other when they have no folder to meet in."""

import itertools
import os
import secrets
import socket

import torch.distributed

_rounds = itertools.count()


def needs_store() -> bool:
    """Whether torchrun's store is the only way to meet."""
    env = os.environ
    return (
        not (env.get("DROVER_CONTROL") or env.get("DROVER_JOIN"))
        and all(env.get(name) for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"))
        and env["WORLD_SIZE"] != "1"
        and torch.distributed.is_available()
    )


def through_store() -> tuple[bytes, bytes, object]:
    """Returns rank 0's address and a secret, with the store, which must be kept until all have met."""
    from torch.distributed.rendezvous import rendezvous  # Some builds lack it.

    store, rank, _ = next(rendezvous("env://"))
    key = f"drover/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/{next(_rounds)}"
    if rank == 0:
        host = os.environ["MASTER_ADDR"]
        place = f"[{host}]" if ":" in host else host
        store.set(key, f"{place}:{_free_port(host)} {secrets.token_hex(32)}")
    address, secret = store.get(key).split()
    return address, secret, store


def _free_port(host: str) -> int:
    """Returns a port that is free for both TCP and UDP, as the meeting needs."""
    family, _, _, _, address = min(socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM))
    for attempt in itertools.count(1):
        with socket.socket(family) as tcp, socket.socket(family, socket.SOCK_DGRAM) as udp:
            tcp.bind(address)
            try:
                udp.bind(tcp.getsockname())
                return int(tcp.getsockname()[1])
            except OSError:
                if attempt == 20:
                    raise
    raise AssertionError
