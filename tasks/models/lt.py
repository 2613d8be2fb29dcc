"""DFed-LT's lightweight transformer (Eq. 2-8): token mixers and channel mixers on a spectrogram."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import fuse_conv_bn_eval

from tasks.models.spec import ModelSpec
from tasks.models.transforms import average_pool, compute_band_frames, compute_spectrogram

type Kernel = tuple[int, int]
SQUEEZE_RATIO = 4
SMALL_BANDS, SMALL_HOPS = 96, 8


class ConvNorm(nn.Module):
    """A convolution with same-size padding, then BatchNorm."""

    def __init__(
        self, in_width: int, out_width: int, kernel: Kernel = (1, 1), stride: int = 1, groups: int = 1
    ) -> None:
        super().__init__()
        padding = (kernel[0] // 2, kernel[1] // 2)
        self.conv = nn.Conv2d(in_width, out_width, kernel, stride, padding, groups=groups, bias=False)
        self.norm: nn.Module = nn.BatchNorm2d(out_width)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.norm(self.conv(inputs))

    def fold(self) -> None:
        """Merges BatchNorm into the convolution, for inference."""
        if isinstance(self.norm, nn.BatchNorm2d):
            self.conv, self.norm = fuse_conv_bn_eval(self.conv, self.norm), nn.Identity()


class TokenMixer(nn.Module):
    """Eq. 3: depthwise 3x3, depthwise 1x1 and identity, which fold into a single depthwise convolution."""

    def __init__(self, width: int, kernel: Kernel) -> None:
        super().__init__()
        self.spatial = ConvNorm(width, width, kernel, groups=width)
        self.scale: nn.Parameter | None = nn.Parameter(torch.zeros(width))  # a depthwise 1x1 convolution

    def forward(self, inputs: Tensor) -> Tensor:
        mixed = self.spatial(inputs)
        return mixed if self.scale is None else torch.addcmul(mixed, inputs, 1 + self.scale[:, None, None])

    @torch.no_grad()
    def fold(self) -> None:
        """Merges the three branches into `spatial`, for inference."""
        if self.scale is not None:
            self.spatial.fold()
            weight = self.spatial.conv.weight
            weight[:, 0, weight.shape[2] // 2, weight.shape[3] // 2] += 1 + self.scale
            self.scale = None


class SqueezeExcite(nn.Module):
    """Squeeze-and-excitation (Eq. 4): scales each channel by a gate computed from the channel means."""

    def __init__(self, width: int) -> None:
        super().__init__()
        squeezed = max(width // SQUEEZE_RATIO, 1)
        self.squeeze, self.excite = nn.Linear(width, squeezed), nn.Linear(squeezed, width)

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs * self.excite(self.squeeze(average_pool(inputs)).relu()).sigmoid()[:, :, None, None]


class ChannelMixer(nn.Module):
    """The two pointwise convolutions and the residual of Eq. 5 and 6."""

    def __init__(self, width: int, expansion: int) -> None:
        super().__init__()
        self.expand, self.project = ConvNorm(width, width * expansion), ConvNorm(width * expansion, width)
        nn.init.zeros_(self.project.norm.get_parameter("weight"))  # each block starts as the identity

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs + self.project(functional.gelu(self.expand(inputs)))


def build_block(width: int, kernel: Kernel, expansion: int, *, excited: bool) -> nn.Sequential:
    """Builds a VCSEBlock if `excited`, or else a VCBlock."""
    excitation = [SqueezeExcite(width)] if excited else []
    return nn.Sequential(TokenMixer(width, kernel), *excitation, ChannelMixer(width, expansion))


def build_downsampling(in_width: int, out_width: int, kernel: Kernel, expansion: int) -> nn.Sequential:
    """Builds the layer between two stages, which halves height and width (Eq. 7)."""
    return nn.Sequential(
        build_block(in_width, kernel, expansion, excited=False),
        ConvNorm(in_width, in_width, kernel, stride=2, groups=in_width),
        ConvNorm(in_width, out_width),
        ChannelMixer(out_width, expansion),
    )


def build_stages(spec: ModelSpec, widths: tuple[int, ...], kernel: Kernel) -> nn.Sequential:
    """Builds a stage of `spec.depths` blocks for each width. `spec.se` selects the blocks with SE."""
    layers = []
    for stage, (width, depth) in enumerate(zip(widths, spec.depths, strict=True)):
        if stage:
            layers.append(build_downsampling(widths[stage - 1], width, kernel, spec.expansion))
        excited = {"first": [0], "second": [min(1, depth - 1)], "all": range(depth), "none": []}[spec.se]
        layers += [build_block(width, kernel, spec.expansion, excited=i in excited) for i in range(depth)]
    return nn.Sequential(*layers)


class LtBranch(nn.Module):
    """The paper's network. It maps (windows, samples) to (windows, widths[-1])."""

    def __init__(self, spec: ModelSpec, widths: tuple[int, ...]) -> None:
        super().__init__()
        stem_width, kernel = max(widths[0] // 2, 1), (3, 3)
        first, second = ConvNorm(1, stem_width, kernel, 2), ConvNorm(stem_width, widths[0], kernel, 2)
        self.stem = nn.Sequential(first, nn.GELU(), second)
        self.stages = build_stages(spec, widths, kernel)
        self.width = widths[-1]

    def forward(self, samples: Tensor) -> Tensor:
        return average_pool(self.stages(self.stem(compute_spectrogram(samples))))


class SmallLtBranch(nn.Module):
    """A small variant whose tokens are whole STFT frames, so that pooling preserves frequency."""

    def __init__(self, spec: ModelSpec, widths: tuple[int, ...]) -> None:
        super().__init__()
        self.stem = ConvNorm(SMALL_BANDS, widths[0])
        self.stages = build_stages(spec, widths, (1, 3))
        self.width = widths[-1]

    def forward(self, samples: Tensor) -> Tensor:
        return average_pool(self.stages(self.stem(compute_band_frames(samples, SMALL_BANDS, SMALL_HOPS))))
