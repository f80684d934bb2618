"""Dense attention with its log-sum-exp, by the fastest of PyTorch's operators that is right on the card."""

import functools
import logging
from collections.abc import Callable

import torch
from torch import Tensor
from torch.backends import cuda

from sparsp_core.attention.autotune import TOLERANCE, fastest_correct
from sparsp_core.attention.mask import Partial, attend

Operator = Callable[[Tensor, Tensor, Tensor], Partial]


def cudnn(q: Tensor, k: Tensor, v: Tensor) -> Partial:
    return Partial.of_operator(
        torch.ops.aten._scaled_dot_product_cudnn_attention(q[None], k[None], v[None], None, True)
    )


def flash(q: Tensor, k: Tensor, v: Tensor) -> Partial:
    return Partial.of_operator(torch.ops.aten._scaled_dot_product_flash_attention(q[None], k[None], v[None]))


OPERATORS: dict[str, Operator] = {"cuDNN": cudnn, "flash": flash, "memory-efficient": attend}
_GUARDS: dict[Operator, Callable[[cuda.SDPAParams], bool]] = {
    cudnn: cuda.can_use_cudnn_attention,
    flash: cuda.can_use_flash_attention,
}


def _takes(operator: Operator, q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether SDPA's own test of the card, build, sizes and back-end flags allows an operator. Operators skip it."""
    guard = _GUARDS.get(operator)
    return guard is None or guard(cuda.SDPAParams(q[None], k[None], v[None], None, 0.0, False, False))


@functools.cache
def choose_operator(device: torch.device, dtype: torch.dtype, width: int) -> tuple[str, str]:
    """Autotunes the dense operator, and returns its name and why it was chosen."""
    generator = torch.Generator(device).manual_seed(0)
    x = torch.randn(3, 8192, 8, width, generator=generator, device=device, dtype=dtype).transpose(1, 2)

    def check(operator: Operator) -> None:
        q, k, v = x[0, :2, :203], x[1, :2, :333], x[2, :2, :333]
        if not _takes(operator, q, k, v):
            raise NotImplementedError("PyTorch does not offer it here")
        scores = q.double() @ k.double().mT * width**-0.5
        expected = Partial((scores.softmax(-1) @ v.double()).to(dtype), scores.logsumexp(-1).float())
        torch.testing.assert_close(operator(q, k, v), expected, atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype])

    subject = f"log-sum-exp operators for {dtype}, width {width}"
    name, results = fastest_correct(OPERATORS, check, lambda operator: operator(*x), device, subject)
    reason = "; ".join(results.values())
    if name is None:
        raise RuntimeError(f"None of PyTorch's attention operators works on this card: {reason}. Update PyTorch.")
    logging.info("Dense parts of attention use the %s operator: %s.", name, reason)
    return name, reason


def attend_fast(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Partial:
    """As `attend`, by the fastest operator. It is for shapes that recur: cuDNN takes long to prepare each new one."""
    if q.is_cuda and bias is None and q.numel() and k.numel():
        operator = OPERATORS[choose_operator(q.device, q.dtype, q.shape[-1])[0]]
        if _takes(operator, q, k, v):
            return operator(q, k, v)
    return attend(q, k, v, bias)
