# /// script
# requires-python = ">=3.14"
# dependencies = ["dynamic-network-architectures==0.4.4", "torch==2.14.1"]
# ///
"""Print the seconds that nnU-Net's 3D network takes for cubic patches. Usage: nnunet.py PATCH_COUNT PATCH_SIZE

It runs in an isolated environment, because the network's package requires an older timm than MCIF does.
"""

import sys
import time

import torch
from dynamic_network_architectures.architectures.unet import PlainConvUNet

patch_count, patch_size = map(int, sys.argv[1:])
network = PlainConvUNet(
    input_channels=2,
    n_stages=6,
    features_per_stage=(32, 64, 128, 256, 320, 320),
    conv_op=torch.nn.Conv3d,
    kernel_sizes=3,
    strides=(1, 2, 2, 2, 2, 2),
    n_conv_per_stage=2,
    num_classes=2,
    n_conv_per_stage_decoder=2,
    conv_bias=True,
    norm_op=torch.nn.InstanceNorm3d,
    norm_op_kwargs={"affine": True},
    nonlin=torch.nn.LeakyReLU,
    nonlin_kwargs={"inplace": True},
).eval()
with torch.no_grad():
    network(torch.randn(1, 2, 64, 64, 64))
    patch, started = torch.randn(1, 2, patch_size, patch_size, patch_size), time.perf_counter()
    for _ in range(patch_count):
        network(patch)
print(time.perf_counter() - started)
