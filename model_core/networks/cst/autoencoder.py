"""The CST autoencoder. Its embedding is added to the detector's position encodings and feeds the slice gate."""

from torch import Tensor, nn
from torch.nn import functional

from model_core.networks.layers import build_conv_block

DOWNSAMPLING_FACTOR = 4  # the image is encoded and reconstructed at 1/4 of its size


class Autoencoder(nn.Module):
    def __init__(self, channels: int, width: int, stride: int) -> None:
        super().__init__()
        downsampling_count = (stride // DOWNSAMPLING_FACTOR).bit_length() - 1
        downsampling_blocks = (build_conv_block(width, width, stride=2) for _ in range(downsampling_count))
        self.encoder = nn.Sequential(
            build_conv_block(channels, width), *downsampling_blocks, build_conv_block(width, width)
        )
        self.decoder = nn.Sequential(
            nn.Conv2d(width, channels * 4**downsampling_count, 3, padding=1), nn.PixelShuffle(2**downsampling_count)
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.encoder(functional.avg_pool2d(images, DOWNSAMPLING_FACTOR))

    def compute_reconstruction_loss(self, embedding: Tensor, images: Tensor) -> Tensor:
        return functional.mse_loss(self.decoder(embedding), functional.avg_pool2d(images, DOWNSAMPLING_FACTOR))
