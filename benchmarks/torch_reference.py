"""The PyTorch side of the speed comparisons: ArcFace's step on our networks, channels-last."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import nn
from torch.nn import functional

LEARNING_RATE, MOMENTUM = 1e-5, 0.9
SCALE, MARGIN = 64.0, 0.3


def training_step(
    embedder: nn.Module,
    inputs: torch.Tensor,
    class_weights_shape: tuple[int, int],
    *,
    compiled: bool = False,
    bfloat16: bool = False,
    weight_decay: float = 0.0,
    clip_norm: float = 0.0,
) -> Callable[[], torch.Tensor]:
    """Returns a function that takes one step of SGD, and gives its loss without waiting for it.

    `compiled` compiles the embedder and the loss as one graph. `bfloat16` and `clip_norm` apply to
    the embedder alone. The update is PyTorch's fused one, which is its fastest.
    """
    device = inputs.device
    weights = nn.Parameter(0.01 * torch.randn(class_weights_shape, device=device))
    labels = torch.randint(len(weights), (len(inputs),), device=device)
    optimizer = torch.optim.SGD(
        [weights, *embedder.parameters()],
        LEARNING_RATE,
        MOMENTUM,
        weight_decay=weight_decay,
        fused=True,
    )

    def forward() -> torch.Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled=bfloat16):
            embeddings = embedder(inputs)
        return arcface_loss(embeddings.float(), weights, labels)

    forward = torch.compile(forward, dynamic=False) if compiled else forward

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        loss = forward()
        loss.backward()
        if clip_norm:
            nn.utils.clip_grad_norm_(embedder.parameters(), clip_norm)
        optimizer.step()
        return loss.detach()

    return step


def arcface_loss(
    embeddings: torch.Tensor, weights: torch.Tensor, labels: torch.Tensor
) -> torch.Tensor:
    rows = torch.arange(len(labels), device=labels.device)
    cosines = functional.normalize(embeddings) @ functional.normalize(weights).T
    target = cosines[rows, labels].clamp(-1 + 1e-7, 1 - 1e-7)
    margined = torch.cos(torch.acos(target) + MARGIN)
    guarded = target - MARGIN * math.sin(MARGIN)
    cosines[rows, labels] = torch.where(target > math.cos(math.pi - MARGIN), margined, guarded)
    return functional.cross_entropy(SCALE * cosines, labels)


def random_images(batch: int, size: int) -> torch.Tensor:
    return (2 * torch.rand(batch, 3, size, size) - 1).contiguous(memory_format=torch.channels_last)


def network(name: str, image_size: int, embedding_size: int) -> nn.Module:
    """Our backbone `small` or `iresnet34`, layer for layer."""
    trunk, width = {"small": (_small_trunk, 128), "iresnet34": (_iresnet34_trunk, 512)}[name]
    dense = nn.Linear(width * math.ceil(image_size / 16) ** 2, embedding_size, bias=False)
    neck = [nn.BatchNorm2d(width), nn.Flatten(), dense, nn.BatchNorm1d(embedding_size)]
    return nn.Sequential(*trunk(), *neck).to(memory_format=torch.channels_last)


def _small_trunk() -> list[nn.Module]:
    layers = [_conv_norm_prelu(3, 16, stride=2)]
    for inputs, outputs in ((16, 32), (32, 64), (64, 128)):
        layers.append(_conv_norm_prelu(inputs, outputs, stride=2))
        layers.append(_Residual(_conv_norm_prelu(outputs, outputs), nn.Identity()))
    return layers


def _iresnet34_trunk() -> list[nn.Module]:
    layers = [_conv_norm_prelu(3, 64)]
    for inputs, outputs, blocks in ((64, 64, 3), (64, 128, 4), (128, 256, 6), (256, 512, 3)):
        layers.append(_block(inputs, outputs, stride=2))
        layers += [_block(outputs, outputs, stride=1) for _ in range(blocks - 1)]
    return layers


def _block(inputs: int, outputs: int, stride: int) -> nn.Module:
    main = nn.Sequential(
        nn.BatchNorm2d(inputs),
        _conv_norm_prelu(inputs, outputs),
        _conv_norm(outputs, outputs, stride),
    )
    shortcut = _conv_norm(inputs, outputs, stride, size=1) if stride > 1 else nn.Identity()
    return _Residual(main, shortcut)


def _conv_norm(inputs: int, outputs: int, stride: int = 1, size: int = 3) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


def _conv_norm_prelu(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    return _conv_norm(inputs, outputs, stride).append(nn.PReLU(outputs))


class _Residual(nn.Module):
    def __init__(self, main: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.main, self.shortcut = main, shortcut

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.main(x) + self.shortcut(x)
