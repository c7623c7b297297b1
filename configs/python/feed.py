"""Train a small head on the features of a frozen sentence encoder, which is downloaded on first use.

python configs/python/feed.py
"""

import torch
from torch import nn
from transformers import AutoModel, AutoTokenizer

from stepline import Feed

NAME = "sentence-transformers/all-MiniLM-L6-v2"
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

things = ["film", "meal", "hotel room", "concert", "book", "train ride", "lecture", "garden"]
verdicts = [["awful", "dull from start to finish", "a waste of money"], ["superb", "a real joy", "worth every penny"]]
reviews = [(f"The {thing} was {words}.", label) for thing in things for label in (0, 1) for words in verdicts[label]]

tokenizer, encoder = AutoTokenizer.from_pretrained(NAME), AutoModel.from_pretrained(NAME)
head = nn.Linear(encoder.config.hidden_size, 2).to(device)
optimizer = torch.optim.Adam(head.parameters(), lr=0.01)

with Feed(reviews, tokenizer, encoder, batch_size=16, pool="mean", cache_bytes=2**20) as feed:
    for _ in range(10):
        for features, _mask, labels in feed:
            optimizer.zero_grad()
            nn.functional.cross_entropy(head(features), labels).backward()
            optimizer.step()
    right = sum((head(features).argmax(1) == labels).sum() for features, _mask, labels in feed)

print(f"accuracy {right / len(reviews):.2f}")
