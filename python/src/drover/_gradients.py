"""Follows each gradient from backward to its reduction.

A reduction works in place and beside backward, so it may begin only once nothing more will be added
to a gradient. PyTorch cannot say when that is. So a gradient is sent when it has arrived, outside
no_sync(), as often as any gradient did in any step before; in the first step none is. Whatever has not
been sent by step() goes then. Ranks need not agree on any of this.
"""

import ctypes as ct
import functools
import operator
import weakref

import torch

from . import _capi
from ._errors import UsageError
from ._job import Job
from ._parameters import Parameter

REMEDIES = (
    "Instead of clip_grad_norm_ pass clip= to the optimizer; instead of GradScaler use its loss scaling, "
    "loss_scale='dynamic' and optimizer.scale(loss); and to accumulate, run all but the last backward under "
    "optimizer.no_sync()"
)
_UNKNOWN = -2  # a version that no tensor has, nor has next
_grad_of, _version_of = operator.attrgetter("grad"), operator.attrgetter("_version")


class Gradients:
    def __init__(
        self, job: Job, handle: ct.c_void_p, parameters: list[Parameter], views: list[torch.Tensor], overlap: bool
    ) -> None:
        self._job, self._lib, self._handle = job, job._lib, handle
        self._names, self._params = [p.name for p in parameters], [p.tensor for p in parameters]
        self._views, self._overlap = views, overlap
        self._all = list(range(len(views)))
        self._indices = [ct.byref(ct.c_int(i)) for i in self._all]
        self._unsent: tuple[list[int], object] = ([], None)  # the last step's, and as a C array
        # Each view's version when it last arrived or was used by a step. Writing in place raises it.
        self._versions = [_UNKNOWN] * len(views)
        self.syncing = True
        self.passes = 0  # the most arrivals outside no_sync() that a gradient has had in one step
        # The same before a checkpoint. It counts only after a step, since fewer ranks may now need more passes.
        self.saved_passes = 0
        self._reset()
        # The parameters must not keep this alive.
        this = weakref.ref(self)
        self._hooks = [
            p.register_post_accumulate_grad_hook(functools.partial(_hook, this, i))  # type: ignore[no-untyped-call]
            for i, p in enumerate(self._params)
        ]

    def _reset(self) -> None:
        n = len(self._views)
        self._arrived, self._sent, self._counts, self._sending = [False] * n, [False] * n, [0] * n, False

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        for p, view in zip(self._params, self._views, strict=True):
            if p.grad is view:
                p.grad = None
        self._hooks, self._params, self._views = [], [], []

    def arrive(self, i: int, p: torch.Tensor) -> None:
        grad, view = p.grad, self._views[i]
        if grad is None:
            return
        if self._sent[i]:
            self._versions[i] = _UNKNOWN
            raise UsageError(
                f"backward changed the gradient of {self._names[i]} after its reduction had begun: no earlier step "
                f"had more than {self.passes} such passes outside no_sync(). {REMEDIES}, or pass overlap=False"
            )
        if grad is not view:
            self._adopt(i, grad)
        elif not self._arrived[i] and view._version == self._versions[i] + 1 and self._job.world > 1:
            if self.syncing and self._overlaps():
                raise self._spent(i)
            # It stays spent, and step() says so unless it is cleared first, as a GAN clears its discriminator's.
            self._versions[i] = view._version
            return
        self._arrived[i], self._versions[i] = True, view._version
        if not self.syncing:
            return
        self._counts[i] += 1
        if self._counts[i] == self.passes and self._overlaps():
            self._job._follow_stream()
            if not self._sending:
                self._lib.drover_optimizer_begin(self._handle, 1)
                self._sending = True
            self._sent[i] = True
            self._lib.drover_optimizer_ready(self._handle, self._indices[i], 1)

    def _overlaps(self) -> bool:
        # Two optimizers share one communicator, on which their buckets could go in any order.
        return self._overlap and len(self._job._optimizers) == 1

    def _adopt(self, i: int, grad: torch.Tensor) -> None:
        view = self._views[i]
        if grad.requires_grad:
            grad = grad.detach()
        if grad.layout == torch.strided:
            view.copy_(grad)
        else:
            view.zero_().add_(grad)
        self._params[i].grad = view

    def reduce(self) -> None:
        """Checks every gradient, and begins the step with the part that changes no weight.

        Looking at hundreds of tensors takes a good fraction of a step. So where the outcome cannot
        change what is sent, the device gets its work first.
        """
        sent = all(self._sent)
        if sent:
            self._lib.drover_optimizer_reduce(self._handle)
        if not all(map(operator.is_, map(_grad_of, self._params), self._views)):
            unsent = self._review()
        elif self._job.world == 1 and not any(self._arrived):
            unsent = self._all
        elif all(self._arrived) and list(map(_version_of, self._views)) == self._versions:
            unsent = [] if sent else [i for i in self._all if not self._sent[i]]
        else:
            unsent = self._review()
        if not sent:
            if unsent != self._unsent[0]:
                self._unsent = unsent, _capi.array(ct.c_int, unsent)
            self._lib.drover_optimizer_ready(self._handle, self._unsent[1], len(unsent))
            self._lib.drover_optimizer_reduce(self._handle)

    def _review(self) -> list[int]:
        """Goes through the gradients one by one, and returns those that have yet to be sent."""
        unsent, versions = [], self._versions
        columns = zip(self._params, self._views, self._arrived, self._sent, versions, strict=True)
        for i, (p, view, arrived, sent, version) in enumerate(columns):
            grad = p.grad
            if arrived and grad is view and view._version == version:
                if not sent:
                    unsent.append(i)
            elif grad is None and not sent:
                pass
            elif arrived or grad is None:
                raise UsageError(
                    f"the gradient of {self._names[i]} was changed after backward. It holds only this rank's share, "
                    f"and its reduction may have begun, so the result would be wrong. {REMEDIES}"
                )
            else:  # It was set by hand, or cleared by zero_grad(set_to_none=False).
                if grad is not view:
                    self._adopt(i, grad)
                elif self._job.world > 1 and view._version == version:
                    raise self._spent(i)
                unsent.append(i)
        return unsent

    def stepped(self) -> None:
        self.passes = max(self.passes, self.saved_passes, *self._counts)
        if self._job.world > 1:
            self._versions = [view._version for view in self._views]
        self._reset()

    def _spent(self, i: int) -> UsageError:
        return UsageError(f"the last step used up the gradient of {self._names[i]}; call zero_grad() after each step")

    def clear(self, set_to_none: bool) -> None:
        if self._sending:
            raise UsageError(
                "zero_grad() would drop gradients whose reduction has begun; call step() first, which skips "
                "gradients that are not finite, or pass overlap=False to the optimizer"
            )
        if set_to_none:
            for p in self._params:
                p.grad = None
        elif grads := [p.grad.detach() for p in self._params if p.grad is not None]:
            torch._foreach_zero_(grads)
        self._versions = [_UNKNOWN] * len(self._views)
        self._reset()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _hook(this: "weakref.ref[Gradients]", i: int, p: torch.Tensor) -> None:
    if (gradients := this()) is not None:
        gradients.arrive(i, p)
