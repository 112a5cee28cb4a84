"""Looks inside a training checkpoint, then finds why two runs came apart."""

import argparse

import torch
from common import run, scratch_folder


def train(lr, path):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Linear(16, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr, momentum=0.9)
    for _ in range(10):
        optimizer.zero_grad()
        model(torch.randn(4, 8)).square().mean().backward()
        optimizer.step()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    torch.save({"step": 10, "args": argparse.Namespace(lr=lr, seed=0), **state}, path)


with scratch_folder():
    train(0.01, "run_a.pt")
    train(0.02, "run_b.pt")
    run("tensordiff peek run_a.pt", expect=0)
    run("tensordiff peek run_a.pt --attributes optimizer/state/0 args --stats", expect=0)
    run("tensordiff compare run_a.pt run_b.pt", expect=1)
