"""Ids, masks and several inputs."""

import numpy as np
import pandas as pd
import pytest
import torch
from captum.attr import IntegratedGradients
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from torch import nn

import unifiedig as uig
from tests.oracle import compute_smooth_oracle

RNG = np.random.default_rng(0)
NUMBERS, NUMBERS_BACKGROUND = RNG.normal(size=(2, 3, 2))
IDS, IDS_BACKGROUND = np.array([[1, 2, 3], [4, 0, 0], [1, 1, 2]]), np.array([[0, 0, 1], [2, 3, 4], [4, 4, 4]])


class Net(nn.Module):
    """A smooth head on two numeric inputs and the six values that `embed` computes from three ids."""

    def __init__(self, embed):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.tables = embed, nn.ModuleList(nn.Embedding(15, 2) for _ in range(3))
        self.head = nn.Sequential(nn.Linear(8, 5), nn.Tanh(), nn.Linear(5, 1))
        self.double()

    def forward(self, numbers, ids):
        return self.head(torch.cat([numbers, self.embed(self.tables, ids).flatten(1)], 1))

    def truth(self, numbers=NUMBERS, ids=IDS, background=(NUMBERS_BACKGROUND, IDS_BACKGROUND)):
        def evaluate_point(numbers, ids):
            return np.hstack([numbers, self.embed(self.tables, torch.tensor(ids)).flatten(1).detach()])

        values = compute_smooth_oracle(
            lambda z: self.head(torch.tensor(z)).detach()[:, 0].numpy(),
            evaluate_point(numbers, ids),
            evaluate_point(*background),
        )
        return values[:, :2], values[:, 2:].reshape(-1, 3, 2).sum(axis=2)


class Calling(nn.Module):
    def __init__(self, inner, call):
        super().__init__()
        self.inner, self.call = inner, call

    def forward(self, x):
        return self.call(self.inner, x)


def embed_with_shared_table(tables, ids):
    return tables[0](ids)


def embed_by_column(tables, ids):
    return torch.stack([tables[j](ids[:, j]) for j in (2, 0, 1)], 1)[:, [1, 2, 0]]


@pytest.mark.parametrize(
    "embed",
    [
        embed_with_shared_table,
        embed_by_column,
        lambda tables, ids: tables[0](ids.long() + torch.tensor([0, 5, 10])),
        lambda tables, ids: tables[0](ids.T).transpose(0, 1),
        lambda tables, ids: tables[0](ids.reshape(-1)).reshape(-1, 3, 2),
        lambda tables, ids: tables[0](ids).add_(tables[1](torch.arange(3))),
        lambda tables, ids: tables[0](ids) + tables[1](torch.arange(3).expand_as(ids)),
        lambda tables, ids: tables[0](nn.functional.pad(ids, (1, 0), value=9))[:, 1:],
        lambda tables, ids: tables[0](ids) - tables[1](ids),
    ],
)
@pytest.mark.parametrize("cap", [None, 1])
def test_ids_are_integrated_at_their_embedding_however_they_reach_it(embed, cap):
    model = Net(embed)
    explanation = uig.Explainer(model, (NUMBERS_BACKGROUND, IDS_BACKGROUND), gradient_batch_size=cap)((NUMBERS, IDS))
    for values, truth in zip(explanation.values, model.truth(), strict=True):
        np.testing.assert_allclose(values, truth, atol=1e-7)
    np.testing.assert_array_equal(explanation.data[1], IDS)
    assert not any(module._forward_hooks for module in model.modules())


@pytest.mark.parametrize("wrap", [lambda net: net, lambda net: Calling(net, lambda net, batch: net(**batch))])
def test_dict_is_matched_by_name(wrap):
    model = Net(embed_by_column)
    explainer = uig.Explainer(wrap(model), {"numbers": NUMBERS_BACKGROUND, "ids": IDS_BACKGROUND})
    explanation = explainer({"ids": torch.tensor(IDS, dtype=torch.int32), "numbers": NUMBERS})
    np.testing.assert_allclose(explanation.values["numbers"], model.truth()[0], atol=1e-7)
    np.testing.assert_allclose(explanation.values["ids"], model.truth()[1], atol=1e-7)
    one = explainer({"ids": IDS[1], "numbers": NUMBERS[1]})
    np.testing.assert_allclose(one.values["ids"], explanation[1].values["ids"], atol=1e-12)


def test_ids_may_be_columns_of_one_frame():
    net, names = Net(embed_by_column), ["age", "income", "job", "city", "car"]
    model = Calling(net, lambda net, x: net(x[:, :2], x[:, 2:].long()))
    background = pd.DataFrame(np.hstack([NUMBERS_BACKGROUND, IDS_BACKGROUND]), columns=names)
    rows = pd.DataFrame(np.hstack([NUMBERS, IDS]), columns=names).astype({"job": int})
    values = uig.Explainer(model, background)(rows[names[::-1]]).values
    np.testing.assert_allclose(values[:, ::-1], np.hstack(net.truth()), atol=1e-7)


def test_integer_features_next_to_ids_are_numeric():
    model, counts = Net(embed_with_shared_table), np.array([[0, 1], [1, 1], [1, 0]])
    values = uig.Explainer(model, (NUMBERS_BACKGROUND, IDS_BACKGROUND))((counts, IDS)).values
    np.testing.assert_allclose(np.hstack(values), np.hstack(model.truth(counts)), atol=1e-7)


def test_none_holds_an_input_at_each_rows_value():
    model = Net(embed_with_shared_table)
    numbers, ids = uig.Explainer(model, (NUMBERS_BACKGROUND, None))((NUMBERS, IDS)).values
    truth = [model.truth(NUMBERS[[k]], IDS[[k]], (NUMBERS_BACKGROUND, IDS[[k] * 3]))[0][0] for k in range(3)]
    np.testing.assert_allclose(numbers, truth, atol=1e-7)
    assert not ids.any()


def test_rows_equal_to_the_background_get_zeros():
    model = Calling(Net(embed_with_shared_table), lambda net, ids: net(torch.zeros(len(ids), 2).double(), ids))
    assert not uig.Explainer(model, IDS[0])(IDS[:1]).values.any()


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_bag_of_ids_gets_a_value_for_each(mode):
    torch.manual_seed(0)
    bag = nn.EmbeddingBag(5, 1, mode=mode, padding_idx=0)
    share = 1 / (IDS > 0).sum(axis=1, keepdims=True) if mode == "mean" else 1
    np.testing.assert_allclose(uig.Explainer(bag, 0)(IDS).values, bag.weight.detach().numpy()[IDS, 0] * share, 1e-5)


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.square = Calling(None, lambda _, x: x**2)

    def forward(self, x, keep=None, mask=None):
        return (self.square(x) * (mask if keep is None else keep)).sum(1)


@pytest.mark.parametrize("layer", [None, "square"])
@pytest.mark.parametrize(
    ("pack", "background", "held"),
    [
        (lambda x, mask: (x, mask), (0.5, None), "keep"),
        (lambda x, mask: {"x": x, "keep": mask.astype(float)}, {"x": 0.5}, "keep"),
        (lambda x, mask: {"x": x, "mask": mask}, 0.5, "mask"),
        (lambda x, mask: {"x": x, "mask": mask.astype(bool)}, {"x": 0.5, "mask": 0}, "mask"),
    ],
)
def test_masks_stay_fixed(pack, background, held, layer):
    mask = np.array([[1, 1], [1, 0], [0, 1]])
    explanation = uig.Explainer(Masked(), background, attribute_after=layer)(pack(NUMBERS, mask))
    np.testing.assert_allclose(explanation.to_frame().iloc[:, :2], (NUMBERS**2 - 0.25) * mask, atol=1e-12)
    np.testing.assert_allclose(explanation.base_values, 0.25 * mask.sum(axis=1))
    assert explanation.held == explanation[1:].held == [held]


def multiply_inputs(inputs):
    x, other = inputs.values()
    return (x * other).sum(1)


HELD_NAMES = [
    "attention_mask", "token_type_ids", "position_ids", "mask", "padding_mask", "key_padding_mask",
    "src_key_padding_mask", "lengths",
]  # fmt: skip


@given(
    st.sampled_from([*HELD_NAMES, "lesion_mask", "Mask", "masks", "utr_len", "length", "treated"]),
    st.sampled_from([bool, np.uint8, int, np.float32]),
    arrays(bool, (3, 2)),
)
@settings(max_examples=60)
def test_only_name_and_type_hold_an_input_whatever_its_values_and_the_other_rows(name, dtype, flags):
    explainer = uig.Explainer(uig.TorchModel(multiply_inputs), 0)
    is_held = name in HELD_NAMES and dtype is not np.float32
    for rows in (slice(None), slice(1)):
        explanation = explainer({"x": NUMBERS[rows], name: flags[rows].astype(dtype)})
        terms = (NUMBERS * flags)[rows]
        np.testing.assert_allclose(explanation.values["x"], terms if is_held else terms / 2, atol=1e-6)
        np.testing.assert_allclose(explanation.values[name], 0 * terms if is_held else terms / 2, atol=1e-6)
        assert explanation.held == [name] * is_held


@pytest.mark.parametrize(
    "switched",
    [
        lambda x, keep: x.masked_fill(~keep, 0),
        lambda x, keep: x * (keep > 0.5),
        lambda x, keep: x * (keep if keep.dtype == torch.bool else 1 - keep),  # As attention reads its masks.
    ],
)
def test_discrete_input_requires_none_background(switched):
    model = uig.TorchModel(lambda x, keep: switched(x, keep).sum(1))
    rows = NUMBERS, np.array([[True, True], [True, False], [False, True]])
    with pytest.raises(ValueError, match=r"X\[1\].*pass None as its background"):
        uig.Explainer(model, 0)(rows)
    np.testing.assert_allclose(uig.Explainer(model, (0, None))(rows).values[0], NUMBERS * rows[1])


def test_column_used_as_id_and_number_sums_both_attributions():
    table = nn.Embedding.from_pretrained(torch.arange(5.0)[:, None] ** 2)
    model = Calling(table, lambda table, x: table(x[:, 0].long())[:, 0] + 10 * x[:, 0] + x[:, 1])
    explainer, rows = uig.Explainer(model, 0), np.array([[3.0, 0.0], [2.0, 1.0]])
    np.testing.assert_allclose(explainer(rows).values, [[39, 0], [24, 1]], atol=1e-4)
    np.testing.assert_allclose(explainer(rows[:1]).values, [[39, 0]], atol=1e-4)


def test_mask_made_from_the_ids_stays_fixed():
    table = nn.Embedding(5, 1)
    model = Calling(table, lambda table, ids: (table(ids)[..., 0] * (ids > 0)).sum(1) / (ids > 0).sum(1))
    weights = table.weight.detach().numpy()[:, 0]
    truth = (weights[IDS] - weights[0]) / (IDS > 0).sum(axis=1, keepdims=True)
    np.testing.assert_allclose(uig.Explainer(model, 0)(IDS).values, truth, atol=1e-6)


def test_sigmoid_is_dropped_though_a_row_of_padding_gives_nan():
    table = nn.Embedding(5, 1)
    logit = Calling(table, lambda table, ids: (table(ids)[..., 0] * (ids > 0)).sum(1) / (ids > 0).sum(1))
    activated = uig.Explainer(nn.Sequential(logit, nn.Sigmoid()), 0)(IDS)
    np.testing.assert_allclose(activated.values, uig.Explainer(logit, 0)(IDS).values, atol=1e-6)


@pytest.mark.parametrize(
    ("embed", "background", "message"),
    [
        (
            embed_with_shared_table,
            (0, IDS_BACKGROUND.mean(axis=0)),
            r"X\[1\] holds ids but its background holds fractions",
        ),
        (embed_with_shared_table, (NUMBERS, IDS[:2]), r"have \[2, 3\] rows"),
        (embed_with_shared_table, {"numbers": 0, "ids": 0}, "X is a tuple of 2 inputs but background is a dict"),
        (lambda tables, ids: nn.functional.one_hot(ids % 2, 2), 0, r"depends on X\[1\], but neither"),
        (embed_with_shared_table, (0, 99), "ids.*the model"),
        (lambda tables, ids: tables[0](ids + 2 * ids.flip(1)), 0, "do not each come from one entry"),
    ],
)
def test_nondifferentiable_inputs_are_rejected(embed, background, message):
    with pytest.raises(ValueError, match=message):
        uig.Explainer(Net(embed), background)((NUMBERS, IDS))


class Columns(nn.Module):
    def forward(self, inputs):
        first, second = inputs.values() if isinstance(inputs, dict) else inputs
        return (first**2).sum(1) + 3 * second.sum(1)


@pytest.mark.parametrize(
    ("name", "column"),
    [
        ("sepal_len", [[1.5], [0.2], [2.0]]),
        ("title_len", [[40], [2], [17]]),
        ("wears_mask", [[1], [0], [1]]),
        ("flags", [[1, 0], [1, 1], [0, 1]]),
        ("flags", [[True, False], [True, True], [False, True]]),
    ],
)
def test_feature_that_resembles_a_mask_or_a_length_gets_its_values(name, column):
    values = uig.Explainer(Columns(), 0)({"numbers": NUMBERS, name: np.array(column)}).values
    np.testing.assert_allclose(values[name], 3 * np.array(column))
    np.testing.assert_allclose(values["numbers"], NUMBERS**2)


def test_lengths_stay_fixed():
    class Mean(nn.Module):
        def forward(self, x, lengths):
            return (x * (torch.arange(2) < lengths[:, None])).sum(1) / lengths

    lengths = np.array([2, 1, 2])
    values = uig.Explainer(Mean(), 0)((NUMBERS, lengths)).values
    np.testing.assert_allclose(values[0], NUMBERS * [[0.5, 0.5], [1, 0], [0.5, 0.5]])
    assert not values[1].any()


def test_input_that_only_some_rows_use_gets_its_values():
    class Routed(nn.Module):
        def forward(self, x, extra):
            chosen = x[:, 0] > 0
            return x[:, 1] + chosen * x[:, 0] * extra if chosen.any() else x[:, 1]

    values = uig.Explainer(Routed(), 0)((np.array([[-5.0, 1], [1, 1], [-1, 1]]), np.full(3, 6.0))).values
    np.testing.assert_allclose(np.column_stack(values), [[0, 1, 0], [3, 1, 3], [0, 1, 0]])


def test_embedding_with_max_norm_keeps_weights():
    table = nn.Embedding.from_pretrained(torch.arange(5.0)[:, None], max_norm=2)
    values = uig.Explainer(Calling(table, lambda table, ids: table(ids).sum(1)), 0)(IDS).values
    np.testing.assert_allclose(values, IDS.clip(max=2), 1e-5)
    assert table.weight[:, 0].tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("per_row", [None, 3])
def test_paired_baselines_match_captums_row_by_row(per_row):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(2, 3, 2), nn.Tanh(), nn.Flatten(), nn.Linear(12, 1)).double()
    rows = torch.randn(4, 2, 5).double()
    background = torch.randn(4, per_row or 1, 2, 5).double()
    result = uig.Explainer(model, background if per_row else background[:, 0], paired=True)(rows)
    each = [IntegratedGradients(model).attribute(rows, baselines).numpy() for baselines in background.unbind(1)]
    np.testing.assert_allclose(result.values, np.mean(each, axis=0), atol=1e-6)


def test_paired_ids_keep_each_rows_own_mask():
    class Bag(nn.Module):
        def __init__(self):
            super().__init__()
            self.items = nn.Embedding(9, 4)

        def forward(self, ids, mask):
            return (self.items(ids) * mask[..., None]).sum(1).tanh().sum(1)

    torch.manual_seed(0)
    model, ids, shuffles = Bag(), torch.randint(9, (3, 5)), torch.randint(9, (3, 2, 5))
    mask = torch.arange(5) < torch.tensor([[5], [3], [2]])
    result = uig.Explainer(model, {"ids": shuffles}, paired=True)({"ids": ids, "mask": mask})
    for k in range(3):
        expected = uig.Explainer(model, {"ids": shuffles[k]})({"ids": ids[k : k + 1], "mask": mask[k : k + 1]})
        np.testing.assert_allclose(result.values["ids"][k], expected.values["ids"][0], atol=1e-5)
