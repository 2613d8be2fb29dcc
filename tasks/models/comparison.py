"""Two of DFed-LT's comparison networks, on the same spectrograms as LT."""

from itertools import pairwise

from torch import Tensor, nn

from tasks.errors import FedslimError
from tasks.models.lt import ConvNorm
from tasks.models.spec import ModelSpec
from tasks.models.transforms import average_pool, compute_spectrogram


class Cnn2dBranch(nn.Module):
    """Conv-BN-MaxPool-ReLU blocks on a window's spectrogram, then global average pooling."""

    def __init__(self, spec: ModelSpec, widths: tuple[int, ...]) -> None:
        super().__init__()
        blocks = [
            nn.Sequential(ConvNorm(*channel_counts, (3, 3)), nn.MaxPool2d(2, ceil_mode=True), nn.ReLU())
            for channel_counts in pairwise((1, *widths))
        ]
        self.blocks = nn.Sequential(*blocks)
        self.width = widths[-1]

    def forward(self, samples: Tensor) -> Tensor:
        return average_pool(self.blocks(compute_spectrogram(samples)))


class MobileNetBranch(nn.Module):
    """MobileNetV3-Large, untrained, without its classifier."""

    def __init__(self, spec: ModelSpec, widths: tuple[int, ...]) -> None:
        super().__init__()
        try:
            from pytorchcv.models.mobilenetv3 import mobilenetv3_large_w1
        except ImportError as error:
            raise FedslimError('mobilenet-v3 needs the `vision` extra: pip install ".[vision]"') from error
        mobilenet = mobilenetv3_large_w1(in_channels=1)
        self.features = nn.Sequential(
            *list(mobilenet.features)[:-1]
        )  # the last layer pools for images of 224 x 224
        self.width = mobilenet.output.conv1.in_channels

    def forward(self, samples: Tensor) -> Tensor:
        return average_pool(self.features(compute_spectrogram(samples)))
