"""Gated DeltaNet on token trees, in plain torch.

A token decays a head's state S [key, value] and adds an update: S <- exp(g) S, u = beta (v - S'k), S <- S + k u'.
With G the sum of g down to a node, and D[i, j] = exp(G[i] - G[j]) where j is i or its ancestor, a whole tree's updates
solve one triangular system, and the state below node n is exp(G[n]) S + the sum of D[n, j] k[j] u[j]'.
So a node keeps only k, u and G until its path is committed, and never a state of its own.
"""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from draftwood.kernels.interface import DeltaRule, DeltaStates
from draftwood.kernels.layout import Batch

_CHUNK = 64  # Prompt tokens in one system.


def verify(x: Tensor, rule: DeltaRule, states: DeltaStates, batch: Batch) -> Tensor:
    """See `Kernels.delta_net`."""
    assert batch.recurrence
    counts, marks = batch.recurrence.on_host
    inputs, a, b = x.split([rule.channels, rule.value_heads, rule.value_heads], dim=1)
    decays, betas = rule.decay_rates * F.softplus(a.float() + rule.decay_bias), b.float().sigmoid()
    outputs = []
    for row, (first, end, _) in enumerate(batch.extents):
        own, last = batch.recurrence.states[row : row + 1].long(), first + counts[row]
        matrix, recent = states.matrices.index_select(0, own), states.inputs.index_select(0, own)
        snapshots = {token + 1: marks[token] for token in range(first, last) if marks[token] >= 0}
        for start, stop in itertools.pairwise(sorted({*range(first, last, _CHUNK), *snapshots, last})):
            history = torch.cat([recent[0], inputs[start:stop]])
            q, k, v = _convolve(history.unfold(0, len(rule.convolution), 1).mT, rule)
            lineage = torch.ones(stop - start, stop - start, dtype=torch.bool, device=x.device).tril()
            output, updates, sums = _solve(q, k, v, decays[start:stop], betas[start:stop], lineage, matrix[0])
            outputs.append(output)
            matrix = _advance(matrix, k[None], updates[None], sums[None], sums[-1:])
            recent = history[None, stop - start :]
            if stop in snapshots:
                states.matrices[snapshots[stop]], states.inputs[snapshots[stop]] = matrix[0], recent[0]
        states.matrices.index_copy_(0, own, matrix)
        states.inputs.index_copy_(0, own, recent)
        if last < end:
            paths, slots = batch.paths[last:end], batch.slots[last:end]
            nodes = slots - states.first_slot
            states.node_inputs[nodes] = inputs[last:end]
            q, k, v = _convolve(_latest_inputs(states, recent, paths, len(rule.convolution)), rule)
            lineage = (paths[:, :, None] == slots).any(dim=1)
            output, updates, sums = _solve(q, k, v, decays[last:end], betas[last:end], lineage, matrix[0])
            states.node_keys[nodes], states.node_updates[nodes], states.node_decays[nodes] = k, updates, sums
            outputs.append(output)
    return torch.cat(outputs)


def commit(states: DeltaStates, sources: Tensor, destinations: Tensor, paths: Tensor) -> None:
    """See `Kernels.advance_states`."""
    matrices, recent = states.matrices[sources], states.inputs[sources]
    if paths.shape[1]:
        nodes, on_path = (paths - states.first_slot).clamp(min=0), (paths >= 0)[..., None]
        sums = torch.where(on_path, states.node_decays[nodes], 0)
        keys, updates = (torch.where(on_path[..., None], t[nodes], 0) for t in (states.node_keys, states.node_updates))
        matrices = _advance(matrices, keys, updates, sums, sums.amin(dim=1))  # G only falls along a path.
        recent = _latest_inputs(states, recent, paths, recent.shape[1])
    stays = destinations < 0
    for held, moved in (states.matrices, matrices), (states.inputs, recent):
        kept = torch.where(stays.view(-1, *[1] * (held.ndim - 1)), held[sources], moved)
        held[torch.where(stays, sources, destinations)] = kept


def _latest_inputs(states: DeltaStates, recent: Tensor, paths: Tensor, count: int) -> Tensor:
    """[paths, count, channels]: the last inputs of each path. Those before it are `recent`, its own or shared."""
    places = (paths >= 0).sum(dim=1, keepdim=True) + torch.arange(-count, 0, device=paths.device)
    on_path = states.node_inputs[(paths.gather(1, places.clamp(min=0)) - states.first_slot).clamp(min=0)]
    before = (places + recent.shape[1]).clamp(max=recent.shape[1] - 1)[..., None].expand(-1, -1, recent.shape[2])
    return torch.where(places[..., None] >= 0, on_path, recent.expand(len(paths), -1, -1).gather(1, before))


def _convolve(windows: Tensor, rule: DeltaRule) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values [tokens, heads, dim] from each token's inputs [tokens, taps, channels]."""
    mixed, width = F.silu((windows.float() * rule.convolution).sum(dim=1)), 2 * rule.key_heads * rule.key_dim
    qk = mixed[:, :width].unflatten(1, (2, rule.key_heads, rule.key_dim))
    q, k = (qk * torch.rsqrt(qk.square().sum(dim=-1, keepdim=True) + 1e-6)).unbind(1)
    return q * rule.key_dim**-0.5, k, mixed[:, width:].unflatten(1, (rule.value_heads, rule.value_dim))


def _solve(
    q: Tensor, k: Tensor, v: Tensor, decays: Tensor, betas: Tensor, lineage: Tensor, matrix: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Outputs, updates and G of tokens below one state. lineage[i, j] says that j is i or its ancestor."""
    q, k = (each.repeat_interleave(v.shape[1] // k.shape[1], dim=1).transpose(0, 1) for each in (q, k))
    sums = torch.where(lineage, decays.T[:, None], 0).sum(dim=2, keepdim=True)  # [heads, tokens, 1]
    fading, betas = (sums - sums.mT).masked_fill(~lineage, -torch.inf).exp(), betas.T[..., None]
    wanted = betas * (v.transpose(0, 1) - sums.exp() * (k @ matrix))
    updates = torch.linalg.solve_triangular(betas * fading * (k @ k.mT), wanted, upper=False, unitriangular=True)
    outputs = sums.exp() * (q @ matrix) + (fading * (q @ k.mT)) @ updates
    return outputs.transpose(0, 1), updates.transpose(0, 1), sums[..., 0].T


def _advance(matrices: Tensor, keys: Tensor, updates: Tensor, sums: Tensor, last: Tensor) -> Tensor:
    """The states below paths [paths, depth, heads, ...], whose G at their ends is `last` [paths, heads]."""
    keys = keys.repeat_interleave(updates.shape[2] // keys.shape[2], dim=2) * (last[:, None] - sums).exp()[..., None]
    return matrices * last.exp()[..., None, None] + keys.permute(0, 2, 3, 1) @ updates.transpose(1, 2)
