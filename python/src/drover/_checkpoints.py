"""Saves and resumes a PyTorch job through Drover's checkpoints."""

import ctypes as ct
import io
import os
import pickle
from collections.abc import Iterator, Mapping
from typing import Any, Protocol, runtime_checkable

import torch

from . import _capi
from ._errors import UsageError
from ._optimizer import Optimizer
from ._parameters import plain_name

_FORMAT = 1


@runtime_checkable
class Stateful(Protocol):
    """Something with state of its own, such as an LR scheduler."""

    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


class Checkpoints:
    """A folder of checkpoints. What any number of ranks save, on any device, any other number can load.

    Each holds the optimizer's weights, state and groups' settings, and rank 0's copy of the rest of the
    model's state_dict and of state. Every rank makes the same calls, between two steps.

    Unless the script has handlers for them, SIGUSR1 now asks for a checkpoint, and SIGTERM for one and a stop.

    Args:
        optimizer: Each optimizer that is saved needs a Checkpoints and a folder of its own.
        model: For its buffers, and the parameters that the optimizer does not train.
        state: By name, objects with state_dict and load_state_dict, or dicts, which are loaded in place.
            They must hold only what torch.load takes with weights_only.
        out: The folder whose "checkpoints" holds them; by default the job's.
        every: The steps between the checkpoints of `steps` and `after`; 0 saves only on request.
        keep: How many of the newest stay; 0 keeps all.
        keep_every: Those whose step is a multiple of this stay for good.
        frozen: False leaves out the parameters that are not trained, for a script that loads them itself.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        model: torch.nn.Module,
        state: Mapping[str, Stateful | dict[str, Any]] | None = None,
        *,
        out: "str | os.PathLike[str] | None" = None,
        every: int = 0,
        keep: int = 2,
        keep_every: int = 0,
        frozen: bool = True,
    ) -> None:
        if not isinstance(optimizer, Optimizer) or not isinstance(model, torch.nn.Module):
            raise TypeError("Checkpoints takes one of Drover's optimizers, and then its model")
        if not all(0 <= n < 2**31 for n in (every, keep, keep_every)):
            raise UsageError(f"every, keep and keep_every are {every}, {keep} and {keep_every}; give 0 to 2^31 - 1")
        self._optimizer, self._model, self._state = optimizer, model, dict(state or {})
        self._job, self._lib = optimizer.job, optimizer._lib
        self._every, self._frozen, self._asked = every, frozen, False
        for name, item in self._state.items():
            if not isinstance(item, Stateful | dict):
                raise UsageError(f"state[{name!r}] could not be loaded in place; put the {type(item)} in a dict")
        self._pack()  # What cannot be saved is better found now than hours in.
        self._handle = ct.c_void_p()
        folder = _capi.path_of(out)
        self._lib.drover_checkpoints_open(optimizer._enter(), folder, keep, keep_every, ct.byref(self._handle))
        self._job._checkpoints.add(self)
        self._job._catch_signals()

    def steps(self, last: int) -> Iterator[int]:
        """Loads, and yields the steps that are left, counted from 1. It calls `after` for each."""
        for step in range(self.load() + 1, last + 1):
            self._job._polled_at = self._job._polled_at or 0
            yield step
            self.after(step, last=step == last)

    def after(self, step: int, *, last: bool = False) -> None:
        """Ends a step: saves if that is due or was asked for, and raises `Stopped` if the job was asked to stop.

        With last, it saves in any case, and waits until that is durable.
        """
        job = self._job
        self._optimizer._enter()
        if job._polled_at != step:  # One vote a step, so that several Checkpoints all save the same one.
            job._polled_at = step
            job._vote()
        if last or self._asked or (self._every and step % self._every == 0):
            self.save(step)
        if last:
            self.wait()
        if job._stop and not any(other._asked and other._optimizer._handle for other in job._checkpoints):
            self.wait()
            job._exit()

    def save(self, step: int) -> None:
        """Begins a checkpoint of the steps so far, numbered step. It is written in the background."""
        self._optimizer._enter()
        self._optimizer._follow_weights()
        data = self._pack() if self._job.rank == 0 else b""
        self._lib.drover_checkpoints_save(self._handle, step, data, len(data))
        self._asked = False

    def wait(self) -> None:
        """Returns once the last checkpoint is durable. Closing the job waits too."""
        self._optimizer._enter()
        self._lib.drover_checkpoints_wait(self._handle)

    def load(self) -> int:
        """Loads the newest sound checkpoint, or the one that -resume-from names, and returns its step; 0 if none."""
        self._optimizer._enter()
        step, address, size = ct.c_int64(), ct.c_void_p(), ct.c_size_t()
        self._lib.drover_checkpoints_load(self._handle, ct.byref(step), ct.byref(address), ct.byref(size))
        try:
            data = ct.string_at(address, size.value)
        finally:
            ct.CDLL(None).free(address)
        if step.value:
            self._optimizer._weights_written()
            self._unpack(step.value, data)
        return step.value

    def _rest_of_model(self) -> dict[str, Any]:
        trained = set(map(id, self._optimizer._params))
        return {
            key: value
            for key, value in self._model.state_dict(keep_vars=True).items()
            if id(value) not in trained and (self._frozen or not isinstance(value, torch.nn.Parameter))
        }

    def _pack(self) -> bytes:
        rest = self._rest_of_model()
        tensors = {id(v): v for v in rest.values() if isinstance(v, torch.Tensor)}
        if (size := sum(t.nbytes for t in tensors.values())) > _capi.MAX_STATE_BYTES:
            raise UsageError(
                f"the model's buffers and frozen parameters have {size >> 20} MiB, and the limit is 1 GiB; "
                "pass frozen=False, and load those in the script"
            )
        copies = {key: t.detach().to("cpu", copy=True) for key, t in tensors.items()}
        saved = {
            "format": _FORMAT,
            "model": {plain_name(key): copies.get(id(value), value) for key, value in rest.items()},
            "groups": [
                {key: value for key, value in group.items() if key not in ("params", "param_names")}
                for group in self._optimizer.param_groups
            ],
            "passes": max(self._optimizer._gradients.passes, self._optimizer._gradients.saved_passes),
            "state": {name: x.state_dict() if isinstance(x, Stateful) else x for name, x in self._state.items()},
        }
        file = io.BytesIO()
        try:
            torch.save(saved, file)
            file.seek(0)
            torch.load(file, map_location="cpu", weights_only=True)
        except (pickle.PickleError, AttributeError, TypeError) as error:
            raise UsageError(
                "the state could not be loaded again; keep to tensors, numbers, strings, lists and dicts, "
                "or allow other types with torch.serialization.add_safe_globals"
            ) from error
        return file.getvalue()

    def _unpack(self, step: int, data: bytes) -> None:
        saved = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True) if data[:2] == b"PK" else None
        if not isinstance(saved, dict) or saved.get("format") != _FORMAT:
            raise UsageError(f"the checkpoint of step {step} is not from this package, or is from a newer version")
        keys = {plain_name(key): key for key in self._rest_of_model()}
        if not self._frozen:  # Those that were saved all the same are the script's to load.
            for key, _ in self._model.named_parameters(remove_duplicate=False):
                saved["model"].pop(plain_name(key), None)
        groups = self._optimizer.param_groups
        for what, theirs, mine in (
            ("the model's state", saved["model"].keys(), keys.keys()),
            ("state", saved["state"].keys(), self._state.keys()),
            ("the parameter groups", set(range(len(saved["groups"]))), set(range(len(groups)))),
        ):
            if theirs != mine:
                raise UsageError(
                    f"the checkpoint of step {step} differs in {what}: it lacks {sorted(mine - theirs)}, and the "
                    f"script lacks {sorted(theirs - mine)}; restore the script, or choose another out"
                )
        self._model.load_state_dict({keys[key]: value for key, value in saved["model"].items()}, strict=False)
        for group, settings in zip(groups, saved["groups"], strict=True):
            group.update(settings)
        self._optimizer._gradients.saved_passes = saved["passes"]
        for name, item in self._state.items():
            if isinstance(item, Stateful):
                item.load_state_dict(saved["state"][name])
            else:
                item.clear()
                item.update(saved["state"][name])
