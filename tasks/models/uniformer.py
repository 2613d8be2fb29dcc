"""UniFormer-S (Li et al. 2022): local mixing by convolution in two stages, then attention in two."""

from torch import Tensor, nn
from torch.nn import functional

from tasks.models.spec import ModelSpec
from tasks.models.transforms import average_pool, compute_spectrogram

DEPTHS = (3, 4, 8, 3)
HEAD_WIDTH, EXPANSION = 64, 4


def _build_position_encoding(width: int) -> nn.Conv2d:
    return nn.Conv2d(width, width, 3, padding=1, groups=width)


class LocalBlock(nn.Module):
    """Mixes neighbouring tokens by depthwise convolution, then applies an MLP."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.position = _build_position_encoding(width)
        self.mix = nn.Sequential(
            nn.BatchNorm2d(width),
            nn.Conv2d(width, width, 1),
            nn.Conv2d(width, width, 5, padding=2, groups=width),
            nn.Conv2d(width, width, 1),
        )
        hidden = EXPANSION * width
        self.feed = nn.Sequential(
            nn.BatchNorm2d(width), nn.Conv2d(width, hidden, 1), nn.GELU(), nn.Conv2d(hidden, width, 1)
        )

    def forward(self, image: Tensor) -> Tensor:
        image = image + self.position(image)
        image = image + self.mix(image)
        return image + self.feed(image)


class GlobalBlock(nn.Module):
    """Mixes all tokens by multi-head self-attention, then applies an MLP."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.position = _build_position_encoding(width)
        self.queries_keys_values = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.project = nn.Linear(width, width)
        hidden = EXPANSION * width
        self.feed = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width)
        )

    def forward(self, image: Tensor) -> Tensor:
        tokens = (image + self.position(image)).flatten(2).transpose(1, 2)
        by_head = self.queries_keys_values(tokens).unflatten(2, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(*by_head.unbind(0))
        tokens = tokens + self.project(attended.transpose(1, 2).flatten(2))
        return (tokens + self.feed(tokens)).transpose(1, 2).reshape_as(image)


class PatchEmbedding(nn.Module):
    """Embeds each patch of `size` x `size` as one token, padding the time axis if needed."""

    def __init__(self, in_width: int, width: int, size: int) -> None:
        super().__init__()
        self.size, self.embed, self.norm = size, nn.Conv2d(in_width, width, size, size), nn.LayerNorm(width)

    def forward(self, image: Tensor) -> Tensor:
        padded = functional.pad(image, (0, -image.shape[3] % self.size))
        return self.norm(self.embed(padded).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class UniFormerBranch(nn.Module):
    """Maps (windows, samples) to (windows, widths[-1]), through the spectrogram."""

    def __init__(self, spec: ModelSpec, widths: tuple[int, ...]) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for stage, (in_width, width, depth) in enumerate(zip((1, *widths), widths, DEPTHS, strict=False)):
            block = LocalBlock if stage < 2 else GlobalBlock
            layers += [
                PatchEmbedding(in_width, width, 2 if stage else 4),
                *(block(width) for _ in range(depth)),
            ]
        self.layers = nn.Sequential(*layers, nn.BatchNorm2d(widths[-1]))
        self.width = widths[-1]

    def forward(self, samples: Tensor) -> Tensor:
        return average_pool(self.layers(compute_spectrogram(samples)))
