import torch
from torch import nn

from unifiedig._adapters.torch.token_pruning import TokenPruning


def test_outputs_and_gradients_at_each_rows_positions_are_unchanged():
    torch.manual_seed(0)
    block = nn.Sequential(nn.Linear(4, 6), nn.GELU(), nn.Linear(6, 3))
    states = torch.randn(2, 5, 4, requires_grad=True)
    positions = torch.tensor([[0, 3], [4, 1]])
    is_selected = torch.zeros(2, 5, 1).scatter(1, positions[..., None], 1.0)
    expected = block(states) * is_selected
    with TokenPruning(positions, 5, lambda: True):
        actual = block(states)

    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(outputs.sum(), states) for outputs in (actual, expected)))
