"""The optimizers. Their defaults are those of timm's Lamb, and of torch.optim's AdamW and SGD."""

from typing import TYPE_CHECKING, Any

from . import _capi
from ._errors import UsageError
from ._optimizer import Optimizer, Options, Params

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Lamb(Optimizer):
    """LAMB, as in timm. The trust ratio applies to groups with weight decay, or to all with always_adapt.

    params is a model, or what torch.optim takes. clip is the largest global norm of the averaged
    gradient, or None. See `Options` for the rest.
    """

    _rule = _capi.LAMB

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        *,
        always_adapt: bool = False,
        clip: float | None = 1.0,
        **options: "Unpack[Options]",
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults, clip, options, always_adapt)


class AdamW(Optimizer):
    """AdamW, as in torch.optim. The arguments are as for `Lamb`."""

    _rule = _capi.ADAMW

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        *,
        clip: float | None = None,
        **options: "Unpack[Options]",
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}, clip, options)


class SGD(Optimizer):
    """SGD with momentum, as in torch.optim. The other arguments are as for `Lamb`."""

    _rule = _capi.SGD

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        clip: float | None = None,
        **options: "Unpack[Options]",
    ) -> None:
        if nesterov and (momentum <= 0 or dampening != 0):
            raise UsageError("nesterov needs a momentum above 0, and no dampening")
        defaults = dict(lr=lr, momentum=momentum, dampening=dampening, weight_decay=weight_decay, nesterov=nesterov)
        super().__init__(params, defaults, clip, options)

    def _settings_of(self, group: dict[str, Any]) -> tuple[float, ...]:
        lr, decay, momentum, dampening = (float(group[key]) for key in ("lr", "weight_decay", "momentum", "dampening"))
        return lr, decay, 0, 0, 0, momentum, dampening, bool(group["nesterov"])
