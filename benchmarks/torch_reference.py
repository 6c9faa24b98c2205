"""A plain PyTorch ArcFace step on the same architectures, channels-last."""

import math
from collections.abc import Callable
from pathlib import Path

import onnx
import torch
from onnx import helper, numpy_helper
from torch import nn
from torch.nn import functional

_PLAIN = {"Add": torch.add, "Sub": torch.sub, "Mul": torch.mul, "Gemm": functional.linear}


def _conv(inputs: int, outputs: int, stride: int = 1, size: int = 3) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


def _active(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    return _conv(inputs, outputs, stride).append(nn.PReLU(outputs))


class _Sum(nn.Module):
    def __init__(self, main: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.main, self.shortcut = main, shortcut

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.main(x) + self.shortcut(x)


def network(name: str, image_size: int, embedding_size: int) -> nn.Module:
    if name == "small":
        layers, width = [_active(3, 16, 2)], 16
        for filters in (32, 64, 128):
            layers += [_active(width, filters, 2), _Sum(_active(filters, filters), nn.Identity())]
            width = filters
    else:
        layers, width = [_active(3, 64)], 64
        for filters, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
            for stride in [2] + [1] * (blocks - 1):
                main = nn.Sequential(
                    nn.BatchNorm2d(width), _active(width, filters), _conv(filters, filters, stride)
                )
                layers.append(
                    _Sum(main, _conv(width, filters, 2, 1) if stride > 1 else nn.Identity())
                )
                width = filters
    dense = nn.Linear(width * (image_size // 16) ** 2, embedding_size, bias=False)
    layers += [nn.BatchNorm2d(width), nn.Flatten(), dense, nn.BatchNorm1d(embedding_size)]
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


class Imported(nn.Module):
    """An ONNX network of y1's operators, with its weights and fixed BatchNorm statistics."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        graph = onnx.load(path).graph
        self.ends, self.weights = (graph.input[0].name, graph.output[0].name), nn.ParameterList()
        self.given = {i.name: torch.tensor(numpy_helper.to_array(i)) for i in graph.initializer}
        self.nodes = []
        for node in graph.node:
            learnt = node.op_type in ("Conv", "Gemm", "PRelu", "BatchNormalization")
            for name in node.input[1:3] if learnt else ():
                value = self.given[name]
                if node.op_type == "Conv" and value.dim() == 4:
                    value = value.contiguous(memory_format=torch.channels_last)
                self.given[name] = nn.Parameter(value)
                self.weights.append(self.given[name])
            settings = {a.name: helper.get_attribute_value(a) for a in node.attribute}
            self.nodes.append((node.op_type, list(node.input), node.output[0], settings))

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        values = {**self.given, self.ends[0]: pixels.permute(0, 2, 3, 1)}
        for kind, inputs, output, own in self.nodes:
            x, *rest = (values[name] for name in inputs)
            if kind == "Conv":
                stride, padding = own.get("strides", 1), own.get("pads", [0, 0])[:2]
                groups = own.get("group", 1)
                x = functional.conv2d(x, *rest, stride=stride, padding=padding, groups=groups)
            elif kind == "BatchNormalization":
                x = functional.batch_norm(x, *rest[2:], *rest[:2], eps=own["epsilon"])
            elif kind == "PRelu":
                x = functional.prelu(x, rest[0].flatten())
            elif kind == "Transpose":
                x = x.permute(own["perm"])
            elif kind == "GlobalAveragePool":
                x = x.mean((2, 3), keepdim=True)
            elif kind == "Cast":
                x = x.float()
            elif kind == "Flatten":
                x = x.flatten(1)
            else:
                x = _PLAIN[kind](x, *rest)
            values[output] = x
        return values[self.ends[1]]


def step_for(
    backbone: nn.Module,
    inputs: torch.Tensor,
    classes: int,
    embedding_size: int,
    compile_head: bool = False,
) -> Callable[[], float]:
    weights = nn.Parameter(0.01 * torch.randn(classes, embedding_size))
    optimizer = torch.optim.SGD([weights, *backbone.parameters()], 1e-5, 0.9, weight_decay=5e-4)
    rows, labels = torch.arange(len(inputs)), torch.randint(classes, (len(inputs),))

    def head(embeddings: torch.Tensor) -> torch.Tensor:
        cosines = functional.normalize(embeddings) @ functional.normalize(weights).T
        target = cosines[rows, labels].clamp(-1 + 1e-7, 1 - 1e-7)
        margined = torch.cos(torch.acos(target) + 0.3)
        guarded = target - 0.3 * math.sin(0.3)
        cosines[rows, labels] = torch.where(target > math.cos(math.pi - 0.3), margined, guarded)
        return functional.cross_entropy(64 * cosines, labels)

    loss_of = torch.compile(head) if compile_head else head

    def step() -> float:
        loss = loss_of(backbone(inputs))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step
