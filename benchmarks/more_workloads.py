"""More architectures, and other batch sizes. The compiler was tuned on these too, so they are no independent test.

Weights are seeded, so nothing is downloaded. Needs torch and transformers.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
import transformers
from torch import Tensor, nn
from workloads import WORKLOADS, FirstOutput, MaskedEncoder, Workload, workload


def _fitted(model: nn.Module, *shape: int) -> Workload:
    """An image model whose batch-norm statistics fit its seeded weights."""
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.randn(4, *shape[1:]))
    return model, (torch.randn(shape),)


def _classifier(config: transformers.PretrainedConfig, size: int = 224) -> Workload:
    config.num_labels = 1000
    return _fitted(FirstOutput(transformers.AutoModelForImageClassification.from_config(config)), 1, 3, size, size)


def _batched(name: str, batch: int) -> Callable[[], Workload]:
    def build() -> Workload:
        module, inputs = WORKLOADS[name]()
        return module, tuple(torch.cat([x.roll(shift, -1) for shift in range(batch)]) for x in inputs)

    return build


for _name, _batch in ("resnet50", 4), ("mobilenet_v2", 8), ("minilm", 8), ("bilstm", 16), ("policy_mlp", 256):
    WORKLOADS[f"{_name}_x{_batch}"] = _batched(_name, _batch)


@workload
def resnet18() -> Workload:
    return _classifier(transformers.ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512]))


@workload
def efficientnet_b0() -> Workload:
    config = transformers.EfficientNetConfig(
        width_coefficient=1.0, depth_coefficient=1.0, hidden_dim=1280, image_size=224
    )
    config.initializer_range = 0.5
    return _classifier(config)


@workload
def regnet() -> Workload:
    """Grouped convolutions, with squeeze and excitation."""
    return _classifier(transformers.RegNetConfig(depths=[1, 3, 6, 6], hidden_sizes=[48, 104, 208, 440], groups_width=8))


@workload
def convnext() -> Workload:
    return _classifier(transformers.ConvNextConfig(layer_scale_init_value=0.5))


@workload
def vit_small() -> Workload:
    return _classifier(transformers.ViTConfig(hidden_size=384, num_attention_heads=6, intermediate_size=1536))


@workload
def segformer() -> Workload:
    """Tokens become images at four scales, which are enlarged and joined."""
    model = transformers.SegformerForSemanticSegmentation(transformers.SegformerConfig(num_labels=19))
    return _fitted(FirstOutput(model), 1, 3, 512, 512)


@workload
def distilbert() -> Workload:
    """One text of 384 tokens."""
    model = MaskedEncoder(transformers.DistilBertModel(transformers.DistilBertConfig()))
    return model, (torch.randint(1000, 20000, (1, 384)), torch.ones(1, 384, dtype=torch.long))


@workload
def llama() -> Workload:
    """Logits for a prompt of 256 tokens."""
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    config = transformers.LlamaConfig(vocab_size=4096, num_hidden_layers=6, use_cache=False, **sizes)
    return FirstOutput(transformers.LlamaForCausalLM(config)), (torch.randint(0, 4096, (1, 256)),)


@workload
def whisper_encoder() -> Workload:
    """Attention over 1,500 frames."""
    return FirstOutput(transformers.WhisperModel(transformers.WhisperConfig()).encoder), (torch.randn(1, 80, 3000),)


@workload
def wav2vec2() -> Workload:
    """Two seconds of sound."""
    model = transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(num_hidden_layers=2))
    return FirstOutput(model), (torch.randn(1, 32000),)


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (16, 32, 64, 128)) -> None:
        super().__init__()

        def block(inputs: int, outputs: int) -> nn.Module:
            first, second = (nn.Conv2d(channels, outputs, 3, padding=1) for channels in (inputs, outputs))
            return nn.Sequential(first, nn.GroupNorm(8, outputs), nn.SiLU(), second, nn.BatchNorm2d(outputs), nn.ReLU())

        self.down = nn.ModuleList(map(block, (3, *widths), widths))
        self.up = nn.ModuleList(block(3 * width, width) for width in reversed(widths[:-1]))
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for block in self.down:
            x = block(nn.functional.max_pool2d(x, 2) if skips else x)
            skips.append(x)
        for block, skip in zip(self.up, skips[-2::-1], strict=True):
            x = block(torch.cat([nn.functional.interpolate(x, scale_factor=2.0, mode="bilinear"), skip], 1))
        return self.head(x)


@workload
def unet() -> Workload:
    return _fitted(UNet(), 1, 3, 256, 256)


class DenseLayer(nn.Module):
    def __init__(self, inputs: int) -> None:
        super().__init__()
        narrow = nn.BatchNorm2d(inputs), nn.ReLU(), nn.Conv2d(inputs, 128, 1, bias=False)
        self.grow = nn.Sequential(*narrow, nn.BatchNorm2d(128), nn.ReLU(), nn.Conv2d(128, 32, 3, padding=1, bias=False))

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x, self.grow(x)], 1)


@workload
def densenet() -> Workload:
    """Concatenation, and normalisation before each convolution."""
    layers, width = [nn.Conv2d(3, 64, 7, 2, 3), nn.MaxPool2d(3, 2, 1)], 64
    for depth in 6, 12, 8:
        layers += [DenseLayer(width + 32 * place) for place in range(depth)]
        width = (width + 32 * depth) // 2
        layers += [nn.BatchNorm2d(2 * width), nn.ReLU(), nn.Conv2d(2 * width, width, 1), nn.AvgPool2d(2)]
    return _fitted(
        nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 1000)), 1, 3, 224, 224
    )


@workload
def gru() -> Workload:
    return FirstOutput(nn.GRU(80, 384, num_layers=2, batch_first=True)), (torch.randn(1, 100, 80),)
