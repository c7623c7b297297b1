"""Train a small text classifier whose four convolutions run side by side.

python configs/python/branches.py
"""

import torch
import torch.nn.functional as F
from torch import nn

from stepline import Branches

LENGTH, LETTERS = 21, 26
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

convs = [nn.Sequential(nn.Conv1d(LETTERS, 16, k), nn.Tanh(), nn.MaxPool1d(LENGTH - k + 1)) for k in (3, 4, 5, 6)]
branches = Branches(convs, dim=1)  # In place of torch.cat([conv(x) for conv in convs], 1).
model = nn.Sequential(branches, nn.Flatten(), nn.Linear(64, 2)).to(device)


def batch(size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Random words, half of which have "abc" somewhere."""
    words, labels = torch.randint(LETTERS, (size, LENGTH)), torch.randint(2, (size,))
    places = torch.randint(LENGTH - 2, (size, 1)) + torch.arange(3)
    words = torch.where(labels[:, None] == 1, words.scatter(1, places, torch.arange(3).expand(size, 3)), words)
    return F.one_hot(words, LETTERS).transpose(1, 2).float().to(device), labels.to(device)


optimizer = torch.optim.Adam(model.parameters(), 0.01)
for _ in range(100):
    x, labels = batch(64)
    optimizer.zero_grad()
    F.cross_entropy(model(x), labels).backward()
    optimizer.step()

with torch.no_grad():
    x, labels = batch(1000)
    print(f"accuracy {(model(x).argmax(1) == labels).float().mean():.2f}")
print(*branches.explain() or ["the plain loop, as always on a CPU"], sep="\n")
