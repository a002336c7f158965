"""Operators that write into a cache or a state. Their naive formulas go a token at a time."""

from itertools import accumulate, product

import torch

from operator_cases.common import BFLOAT, HALF, Case, ints, randn, rms_norm, rotary, to_int8

SLOTS = torch.tensor([7, -1, 0, 9], dtype=torch.int32)


def write_tokens(key, value, key_cache, value_cache, slots, cache_mode="PA_NZ"):
    caches = key_cache.clone(), value_cache.clone()
    for tokens, cache in zip((key, value), caches, strict=True):
        plain = cache.shape[2:] == tokens.shape[1:]
        for token, slot in zip(tokens, slots.tolist(), strict=True):
            block, place = divmod(slot, cache.shape[1 if plain else -2])
            if slot >= 0:
                room = cache[block, place] if plain else cache[block, ..., place, :]
                room.copy_(token.view(room.shape))
    return caches


def paged_case(overload, label, key_cache, value_cache, make=lambda *shape: randn(*shape, dtype=HALF), **options):
    def arguments():
        return make(4, 2, 32), make(4, 2, 64), make(*key_cache), make(*value_cache), SLOTS, options

    return Case(overload, arguments, write_tokens, label, writes=() if "functional" in overload else (2, 3))


def scatter_nd(target, indices, updates):
    target = target.clone()
    for place in product(*map(range, indices.shape[:-1])):
        if indices[place].min() >= 0:
            target[tuple(indices[place])] = updates[place]
    return target


def halves_of_pairs(x, cos, sin):
    return rotary(torch.cat([x[..., ::2], x[..., 1::2]], -1), cos, sin)


def latent(kv, gamma, cos, sin, index, k_cache, ckv_cache, cache_mode="Norm", v=None, is_output_kv=False, **scales):
    if v is None:
        results = halves_of_pairs(kv[..., 512:], cos, sin), rms_norm(kv[..., :512], gamma, 1e-5)[0]
    else:
        key = rms_norm(kv, gamma, 1e-5)[0]
        results = torch.cat([halves_of_pairs(key[..., :64], cos, sin), key[..., 64:]], -1), v
    caches, size = (k_cache.clone(), ckv_cache.clone()), k_cache.shape[1]
    for values, cache, scale in zip(results, caches, ("k_rope_scale", "c_kv_scale"), strict=True):
        values, tile = (to_int8(values * scales[scale]), 32) if scales else (values, 16)
        for entry, token in product(range(len(kv)), range(kv.shape[2])):
            own = index.view(len(kv), -1)[entry]
            slot = own[token // size] if "BLK" in cache_mode else own[token]
            block, place = slot // size, (token if "BLK" in cache_mode else slot) % size
            if slot < 0:
                continue
            if cache_mode == "Norm":
                cache[entry, 0, slot] = values[entry, 0, token]
            elif cache_mode.endswith("NZ"):
                cache.view(len(cache), -1, size, tile)[block, :, place] = values[entry, 0, token].view(-1, tile)
            else:
                cache[block, place, 0] = values[entry, 0, token]
    return caches, [values * is_output_kv for values in results]


def latent_case(mode, suffix="", quantised=False, with_v=False):
    def arguments():
        widths = (192, 128) if with_v else (64, 512)
        inputs = [(2, 1, 3, 192 if with_v else 576), (192 if with_v else 512,), (2, 1, 3, 64), (2, 1, 3, 64)]
        index = [6, 0, -1, 2] if "BLK" in mode else [[3, 0, -1], [0, 1, 4]] if mode == "Norm" else [7, 0, -1, 2, 3, 5]
        shapes = [(2, 1, 5, width) if mode == "Norm" else (4, 2, 1, width) for width in widths]
        options = {"cache_mode": mode, "is_output_kv": mode != "Norm"}
        options |= {"k_rope_scale": randn(64) * 9, "c_kv_scale": randn(512) * 9} if quantised else {}
        options |= {"v": randn(2, 1, 3, 128, dtype=HALF)} if with_v else {}
        caches = (ints(*shape) if quantised else randn(*shape, dtype=HALF) for shape in shapes)
        return *(randn(*shape, dtype=HALF) for shape in inputs), torch.tensor(index), *caches, options

    def naive(*args, **kwargs):
        caches, results = latent(*args, **kwargs)
        return (results, caches) if suffix else (caches, results, caches)

    label = mode + " int8" * quantised + " with v" * with_v
    return Case(f"npu_kv_rmsnorm_rope_cache{suffix}", arguments, naive, label, () if "functional" in suffix else (5, 6))


def delta_steps(query, key, value, state, tokens, beta=None, g=None, gk=None, scale=1.0, **_):
    """Yields each token, its result and the state after it."""
    for token in tokens:
        q, k = (x[token].repeat_interleave(value.shape[1] // key.shape[1], 0) for x in (query, key))
        state = state if g is None else state * g[token].exp()[:, None, None]
        state = state if gk is None else state * gk[token].exp()[:, None, :]
        error = (value[token] - torch.einsum("nvk,nk->nv", state, k)) * (1 if beta is None else beta[token, :, None])
        state = state + torch.einsum("nv,nk->nvk", error, k)
        yield token, torch.einsum("nvk,nk->nv", state, q * scale), state


def sequences(lengths):
    return [
        range(end - length, end) for length, end in zip(lengths.tolist(), accumulate(lengths.tolist()), strict=True)
    ]


def recurrent(query, key, value, state, actual_seq_lengths, ssm_state_indices, num_accepted_tokens=None, **options):
    out, states = torch.zeros_like(value), state.clone()
    for entry, tokens in enumerate(sequences(actual_seq_lengths)):
        start = state[ssm_state_indices[tokens[0 if num_accepted_tokens is None else num_accepted_tokens[entry] - 1]]]
        for token, result, after in delta_steps(query, key, value, start, tokens, **options):
            out[token], states[ssm_state_indices[token]] = result, after
    return out, states


def chunked(query, key, value, initial_state, actual_seq_lengths, **options):
    out, states = torch.zeros_like(value), initial_state.clone()
    for entry, tokens in enumerate(sequences(actual_seq_lengths)):
        for token, result, after in delta_steps(query, key, value, initial_state[entry], tokens, **options):
            out[token], states[entry] = result, after
    return out, states


def delta_inputs(lengths):
    tokens = sum(lengths)
    query, key = torch.nn.functional.normalize(randn(2, tokens, 2, 16), dim=-1).to(BFLOAT)
    options = {"beta": torch.rand(tokens, 4).to(BFLOAT), "actual_seq_lengths": torch.tensor(lengths).int()}
    return query, key, randn(tokens, 4, 8, dtype=BFLOAT), options


def recurrent_arguments(speculative):
    *inputs, options = delta_inputs([1, 3, 2])
    options |= {"scale": 0.5, "ssm_state_indices": torch.randperm(8)[:6].int()}
    if speculative:
        options |= {"num_accepted_tokens": torch.tensor([1, 3, 1]).int(), "g": -torch.rand(6, 4)}
        options |= {"gk": -torch.rand(6, 4, 16)}
    return *inputs, randn(8, 4, 8, 16, dtype=BFLOAT), options


def chunked_arguments(lengths, decays):
    *inputs, options = delta_inputs(lengths)
    options |= {"g": -torch.rand(sum(lengths), 4) / 9, "scale": 0.5} if decays else {}
    return *inputs, options | {"initial_state": randn(len(lengths), 4, 8, 16, dtype=BFLOAT)}


PLAIN, TILED = ((3, 4, 2, 32), (3, 4, 2, 64)), ((3, 4, 4, 16), (3, 8, 4, 16))
CASES = [
    paged_case("npu_scatter_pa_kv_cache", "tiles", *TILED),
    paged_case("npu_scatter_pa_kv_cache", "plain", *PLAIN, cache_mode="Norm"),
    paged_case("npu_scatter_pa_kv_cache", "no mode", *PLAIN, randn, cache_mode=None),
    paged_case("npu_scatter_pa_kv_cache", "tiles by head", (3, 2, 1, 4, 32), (3, 2, 2, 4, 32), ints),
    paged_case("npu_scatter_pa_kv_cache_functional", "", *TILED),
    paged_case("_npu_reshape_and_cache", "plain", *PLAIN),
    paged_case("_npu_reshape_and_cache", "tiles", *TILED),
    Case(
        "npu_scatter_nd_update",
        lambda: (randn(4, 5, 6), torch.tensor([[[3, 4], [0, 0]], [[-1, 2], [1, 2]]]), randn(2, 2, 6), {}),
        scatter_nd,
    ),
    Case(
        "npu_scatter_nd_update_",
        lambda: (ints(3, 10).t(), SLOTS[:, None], ints(4, 3), {}),
        lambda *args: [scatter_nd(*args)] * 2,
        writes=(0,),
    ),
    *map(latent_case, ("Norm", "PA", "PA_NZ", "PA_BLK_BNSD", "PA_BLK_NZ")),
    latent_case("PA_NZ", quantised=True),
    latent_case("PA_BNSD", "_v2", with_v=True),
    latent_case("PA", "_v2_functional", quantised=True),
    Case("npu_recurrent_gated_delta_rule", lambda: recurrent_arguments(True), recurrent, writes=(3,)),
    Case("npu_recurrent_gated_delta_rule_functional", lambda: recurrent_arguments(False), recurrent),
    Case("npu_chunk_gated_delta_rule", lambda: chunked_arguments([3, 70], True), chunked),
    Case("npu_chunk_gated_delta_rule", lambda: chunked_arguments([5], False), chunked, "defaults"),
]
