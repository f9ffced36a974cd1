"""The operations of a kernel back end, and their operands. No operation reads a tensor's value on the host."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from numpy.typing import NDArray
from torch import Tensor

from draftwood.kernels.layout import Batch
from draftwood.kernels.moments import Moment
from draftwood.kernels.stacks import Coding, Stack


@dataclass(frozen=True, slots=True)
class Matrix:
    """A linear layer's weights, in the layout of the back end that packed them.

    A gated matrix holds a gate and an up projection, and yields silu(gate) * up.
    """

    weight: Tensor
    bias: Tensor | None
    out_features: int
    in_features: int
    gated: bool


@dataclass(frozen=True, slots=True)
class QuantizedMatrix:
    """A `Matrix` whose rows come in parts, since each projection has scales and perhaps a format of its own."""

    parts: tuple[Stack, ...]
    bias: Tensor | None
    gated: bool


@dataclass(frozen=True, slots=True)
class SharedExpert:
    """The gated MLP that every token goes to. Neither matrix has a bias."""

    gate_up: Matrix | QuantizedMatrix
    down: Matrix | QuantizedMatrix


@dataclass(frozen=True, slots=True)
class Experts:
    gate: Stack
    up: Stack
    down: Stack
    shared: SharedExpert | None = None


@dataclass(frozen=True, slots=True)
class Norm:
    """An RMS norm, which kernels fuse into the operation that follows it."""

    weight: Tensor
    eps: float


@dataclass(frozen=True, slots=True)
class KeyValues:
    """One layer's cache, in the layout of the back end that made it."""

    keys: Tensor
    values: Tensor
    heads: int
    head_dim: int
    scales: tuple[float, float]  # What its keys and its values were divided by.


@dataclass(frozen=True, slots=True)
class DenseLayer:
    """Attention and then a gated MLP, on a lone rank. Its norms have one epsilon."""

    attention_norm: Norm
    qkv: Matrix | QuantizedMatrix
    qk_norms: tuple[Norm, Norm] | None
    cache: KeyValues
    out: Matrix | QuantizedMatrix
    mlp_norm: Norm
    gate_up: Matrix | QuantizedMatrix
    down: Matrix | QuantizedMatrix


# From some layers' numbers, the residual stream before them, the batch and its rotary angles, to the stream after them.
FusedLayers = Callable[[range, Tensor, Batch, Tensor], Tensor]


@dataclass(frozen=True, slots=True)
class Draw:
    """Turns each node's logits into scores: logits * scale + noise(key, token) * noise_scale."""

    scales: Tensor  # [nodes] float32
    noise_scales: Tensor  # [nodes] float32
    keys: Tensor  # [nodes] int64
    noisy: bool  # False if every noise scale is zero.
    token_ids: Tensor | None = None  # [columns] int32, whose noise each gets, if `top_scores` has a reduced vocabulary.


@dataclass(frozen=True, slots=True)
class Filters:
    """Top-k, then top-p over what is left, then min-p. Equal logits rank by token id."""

    scales: Tensor  # [nodes] float32, 1 / temperature
    top_k: Tensor  # [nodes] int32, at least 1
    top_p: Tensor  # [nodes] float32
    min_p: Tensor  # [nodes] float32

    def __getitem__(self, nodes: slice | Tensor) -> "Filters":
        return Filters(self.scales[nodes], self.top_k[nodes], self.top_p[nodes], self.min_p[nodes])


IS_END, IN_PROMPT, ONE_USE = 1, 2, 4  # The parts of a word of `Penalties.history`.


@dataclass(frozen=True, slots=True)
class Penalties:
    """By request slot and column of the logits. One more column stands for the tokens that have none."""

    history: Tensor  # [slots, columns + 1] int32: a token's uses in the answer, and its two flags
    bias: Tensor  # [slots, columns + 1] float32
    terms: Tensor  # [slots, 4] float32: 1 if the slot has any of this, then its repetition, frequency and presence


@dataclass(frozen=True, slots=True)
class TokenMasks:
    table: Tensor  # [masks, bytes] uint8, a bit for each token of the whole vocabulary, the lowest first
    choices: Tensor  # [nodes] int32, a row of the table, or -1 for none


@dataclass(frozen=True, kw_only=True)
class Routing:
    experts: int
    per_token: int
    normalizes: bool
    sigmoid: bool = False  # Else softmax.
    scale: float = 1.0
    groups: int = 1  # A token's experts come from the best few groups, each judged by its best two.
    groups_per_token: int = 1

    def __post_init__(self) -> None:
        size, rest = divmod(self.experts, self.groups)
        if rest or not 0 < self.per_token <= size * self.groups_per_token <= self.experts:
            raise ValueError(f"{self.per_token} of {self.experts} experts in {self.groups} groups cannot be chosen")


@dataclass(frozen=True, slots=True)
class LatentRule:
    """One rank's heads of a layer of latent attention."""

    norm: Norm  # Of the latent.
    key_up: Tensor  # [heads, the part of a key that RoPE leaves alone, rank]
    value_up: Tensor  # [heads, value dim, rank]
    interleaved: bool  # RoPE pairs (2j, 2j + 1). The cache has them as (j, j + width / 2) either way.
    scale: float  # Of the scores.
    cache_scale: float = 1.0  # Entries are stored divided by it. `scale` and `value_up` make up for that.

    @property
    def rank(self) -> int:
        return self.key_up.shape[2]


# The columns after a partial result's latent. Two add up to its log-sum-exp, which one 16-bit number would round too
# much, and zeros keep the rows aligned. The first is -inf if its rank has seen no entry.
PARTIAL_TAIL = 8


@dataclass(frozen=True, slots=True)
class DeltaRule:
    """One rank's part of a layer. The tensors are float32."""

    key_heads: int
    key_dim: int
    value_heads: int
    value_dim: int
    convolution: Tensor  # [taps, channels], the last tap for the token itself
    decay_rates: Tensor  # [value heads], -exp(A_log)
    decay_bias: Tensor  # [value heads]

    @property
    def channels(self) -> int:
        return self.convolution.shape[1]


@dataclass(frozen=True, slots=True)
class DeltaStates:
    """The states of requests and snapshots, then what the tree nodes keep, from the scratch slot `first_slot` on."""

    matrices: Tensor  # [states, value heads, key dim, value dim]
    inputs: Tensor  # [states, taps - 1, channels], the latest before the convolution
    first_slot: int
    node_inputs: Tensor  # [nodes, channels]
    node_keys: Tensor  # [nodes, key heads, key dim]
    node_updates: Tensor  # [nodes, value heads, value dim]
    node_decays: Tensor  # [nodes, value heads], G in the reference


class Kernels(Protocol):
    name: str
    device: torch.device
    dtype: torch.dtype
    activation_dtype: torch.dtype
    cache_dtype: torch.dtype
    notes: list[str]  # How it chose among versions of an operation.
    fallbacks: list[str]  # What runs slower than it could, and why.
    captures: bool = False  # Whether passes run as graphs, for which every operation must take a padded batch.
    graph_nodes: int = 0  # The most nodes below a root that a recurrent model's graphs can have.
    compiles_by_shape: bool = False  # If so, only the calls that a model makes can prove it right.
    is_asynchronous: bool = False  # Operations return before the device has run them.
    multiplies_integers: bool = False  # It can round inputs to 8 bits, and take integer dot products with them.
    gains_by_quantizing: bool = False  # The matrices that `quantize` makes are faster than 16-bit ones.

    def now(self) -> Moment:
        """When the device has run all that it was given so far."""

    def end_tuning(self) -> None:
        """From here on no operation times its versions, which would hold up a request."""

    def vector(self, weight: Tensor) -> Tensor:
        """Take a norm's weight or a bias onto the device."""

    def pack(self, weight: Tensor, bias: Tensor | None = None, *, gated: bool = False) -> Matrix:
        """Take a weight [out, in] onto the device. If gated, the first half of its rows is the gate."""

    def embed(self, tokens: Tensor, table: Matrix, first_token: int) -> Tensor:
        """Rows [tokens, width] of a table that starts at `first_token`; zeros for tokens outside it."""

    def keep(self, stack: Stack) -> Stack:
        """Take matrices onto the device as they are. It may keep their memory."""

    def quantize(self, stack: Stack, coding: Coding, home: torch.device | None = None) -> Stack:
        """Round matrices to FP8, INT8 or INT4, in the blocks that suit this back end. They go to `home`, if given."""

    def pack_integers(self, parts: Sequence[Stack], bias: Tensor | None, *, gated: bool = False) -> Matrix | None:
        """The parts' rows as a matrix that rounds its inputs to 8 bits, if this back end can make one of them."""

    def pack_integer_experts(self, experts: Experts) -> Any:
        """As `pack_integers`, in place of `settle_experts`."""

    def write_rows(self, matrix: Matrix | QuantizedMatrix, rows: NDArray, stack: Stack) -> None:
        """Replace rows of a matrix that `pack_integers` or `keep` made of one stack, with the host's in that format."""

    def linear(
        self, x: Tensor, matrix: Matrix | QuantizedMatrix, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        """residual + matrix(norm(x)), for x [tokens, in]."""

    def multiply(self, x: Tensor, stack: Stack, choices: Tensor | None = None) -> Tensor:
        """[products, rows]. Each row of x meets as many of the int32 `choices` in turn, or else the one matrix."""

    def route(
        self, residual: Tensor, router: Matrix, rule: Routing, bias: Tensor | None, norm: Norm
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The normalized tokens, and each one's distinct experts and their weights, from float32 logits.

        A router with one row more than there are experts gives one more weight, the shared expert's: that row's
        sigmoid. The same inputs give the same bits on every rank.
        """

    def settle_experts(self, experts: Experts, per_token: int) -> Any:
        """The experts in the form that `mix_experts` takes."""

    def mix_experts(
        self, x: Tensor, experts: Any, choices: Tensor, weights: Tensor, residual: Tensor | None = None
    ) -> Tensor:
        """residual + the weighted sum of the gated MLPs that each token chose, and of the shared one."""

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        """For a norm that no single operation follows."""

    def normalize_gated(self, x: Tensor, gates: Tensor, norm: Norm) -> Tensor:
        """Each head of float32 x [tokens, heads, dim] normalized, times silu(gates), as [tokens, heads * dim]."""

    def cache_bytes_per_token(self, heads: int, head_dim: int, fp8: bool = False) -> int: ...

    def new_cache(
        self, num_pages: int, heads: int, head_dim: int, fp8_scales: tuple[float, float] | None = None
    ) -> KeyValues:
        """With `fp8_scales`, its keys and values are stored in FP8."""

    def store(self, kv: Tensor, cache: KeyValues, batch: Batch, rotary: Tensor, k_norm: Norm | None) -> None:
        """The cache write of `attend` alone. kv is [tokens, 2 * KV heads * head_dim] and may be overwritten."""

    def attend(
        self, qkv: Tensor, cache: KeyValues, batch: Batch, rotary: Tensor, qk_norms: tuple[Norm, Norm] | None
    ) -> Tensor:
        """Normalize and rotate queries and keys, write keys and values to their slots, and attend.

        qkv is [tokens, (query heads + 2 * KV heads) * head_dim] and may be overwritten. rotary is float32
        [tokens, at most head_dim]: cosines, then sines. Returns [tokens, query heads * head_dim].
        """

    def attend_gated(
        self, qkv: Tensor, cache: KeyValues, batch: Batch, rotary: Tensor, qk_norms: tuple[Norm, Norm] | None
    ) -> Tensor:
        """As `attend`, but each head's queries are followed by as many gates, whose sigmoids scale its output."""

    def fuse_layers(self, layers: Sequence[DenseLayer]) -> FusedLayers | None:
        """A faster way to the bits that `linear` and `attend` give, if there is one. The caller keeps the layers."""

    def store_latents(self, entries: Tensor, rule: LatentRule, cache: Tensor, batch: Batch, rotary: Tensor) -> None:
        """Normalize each token's latent, rotate the key that follows it, and write both to a cache [slots, widths].

        A slot of -1 is no write. If there is one, no token may have the cache's last slot.
        """

    def attend_latents(
        self, queries: Tensor, entries: Tensor, rule: LatentRule, cache: Tensor, batch: Batch, rotary: Tensor
    ) -> Tensor:
        """Store the entries, and attend with queries [tokens, heads, dim] whose last dimensions are to be rotated.

        Returns [tokens, heads * value dim].
        """

    def absorb_queries(
        self, queries: Tensor, entries: Tensor, rule: LatentRule, cache: Tensor, batch: Batch, rotary: Tensor
    ) -> Tensor:
        """Store the entries, and return the queries times `key_up` and rotated: [tokens, heads, an entry's width]."""

    def attend_partial(self, queries: Tensor, rule: LatentRule, cache: Tensor, batch: Batch) -> Tensor:
        """Every rank's absorbed queries [ranks, tokens, heads, width] against the entries that this one holds.

        Returns their partial results: mixed latents, as [ranks, tokens, heads, latent rank + `PARTIAL_TAIL`].
        """

    def merge_partials(self, partials: Tensor, rule: LatentRule) -> Tensor:
        """From every rank's partials for this one's heads, and for any padding, to what `attend_latents` gives."""

    def settle_states(self, states: DeltaStates, rule: DeltaRule) -> DeltaStates:
        """Blank states in the form that the next two take. A back end orders each matrix in its own way."""

    def delta_net(self, x: Tensor, rule: DeltaRule, states: DeltaStates, batch: Batch) -> Tensor:
        """Move each row's state up to its root, saving its snapshots on the way, and run its tree from there.

        x is [tokens, queries + keys + values + a + b]. Returns float32 [tokens, value heads, value dim].
        """

    def advance_states(self, states: DeltaStates, sources: Tensor, destinations: Tensor, paths: Tensor) -> None:
        """Move states along paths [moves, depth] of the latest nodes. No move writes a state that another reads.

        Here and in `move`, a destination of -1 is no move.
        """

    def move(self, cache: KeyValues, sources: Tensor, destinations: Tensor) -> None:
        """Copy cache entries between int32 slots. No destination is another entry's source."""

    def move_latents(self, cache: Tensor, sources: Tensor, destinations: Tensor) -> None:
        """As `move`, for a latent cache."""

    def penalize(self, logits: Tensor, penalties: Penalties, slots: Tensor, branches: Tensor, short: Tensor) -> Tensor:
        """Apply penalties and bias to float32 logits [nodes, columns], in place.

        The others are int32. A node also counts its `branches` [nodes, depth], the columns of the drafts that lead to
        it. Where `short` [nodes] is set, end tokens get -inf.
        """

    def choose(self, logits: Tensor, draw: Draw, masks: TokenMasks | None, first_token: int) -> tuple[Tensor, Tensor]:
        """The best score that the masks allow and its token, each [nodes, 1]. It may overwrite the logits."""

    def mask(self, logits: Tensor, masks: TokenMasks, first_token: int) -> None:
        """Set to -inf what the masks forbid, in float32 logits [nodes, tokens] that start at `first_token`."""

    def top_scores(self, logits: Tensor, draw: Draw, first_token: int, k: int) -> tuple[Tensor, Tensor, Tensor]:
        """The k best scores of float32 logits [nodes, tokens] that start at `first_token`.

        Returns scores [nodes, k], their int32 token ids (the lower on a tie), and log-sum-exp of all scores [nodes].
        """

    def truncate(self, logits: Tensor, filters: Filters) -> Tensor:
        """Set to -inf what the filters drop from float32 logits [nodes, vocabulary], which may be overwritten."""

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor: ...
