"""Detection of inputs, such as masks, that are held at each row's value."""

from unifiedig._networks.contract import Inputs, Key, Network

#: Integer or boolean inputs with exactly one of these names are held.
HELD_NAMES = frozenset({
    "attention_mask", "key_padding_mask", "lengths", "mask", "padding_mask", "position_ids", "src_key_padding_mask",
    "token_type_ids",
})  # fmt: skip


def get_input_name(network: Network, key: Key) -> str:
    """Return an input's name. A positional input is named after the model's parameter, or else its index."""
    if isinstance(key, int):
        return network.input_names[key] if key < len(network.input_names) else f"x{key}"
    return "x" if key is None else str(key)


def find_held_inputs(network: Network, rows: Inputs) -> set[Key]:
    return {
        key for key, part in rows.items() if get_input_name(network, key) in HELD_NAMES and part.dtype.kind in "biu"
    }
