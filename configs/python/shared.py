"""Serve five threads from one image model.

python configs/python/shared.py
"""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn

from stepline import Shared

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

layers = [nn.Conv2d(3, 16, 3, 2), nn.BatchNorm2d(16), nn.ReLU(), nn.AdaptiveMaxPool2d(1), nn.Flatten()]
net = nn.Sequential(*layers, nn.Linear(16, 10)).to(device).eval()
images = torch.randn(200, 1, 3, 32, 32)  # They may stay on the CPU.

with Shared(net) as model, ThreadPoolExecutor(5) as threads:
    scores = torch.cat(list(threads.map(model, images)))
    print(*model.explain(), sep="\n")

with torch.no_grad():
    print(f"largest difference from the model itself {(scores - net(images[:, 0].to(device))).abs().max():.4f}")
