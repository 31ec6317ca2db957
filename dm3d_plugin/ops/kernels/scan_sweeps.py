"""The scan's kernels. A program is one warp, which takes a block of channels through one chunk of rows.

A thread keeps all N states of its channels in registers. Chunks that begin inside a sequence get their first state
from `summarise` and `carry`. Rows are loaded ahead of their turn, which hides the memory's latency. Loops are `while`,
since the interpreter cannot take a `for` whose bounds are known only at run time.
"""

import triton
import triton.language as tl
from triton.language import tensor

from .launch import LOG2E

FORGET = tl.constexpr(1e30)  # a delta so long that nothing of the state is left


@triton.jit
def _softplus(x: tensor) -> tensor:
    e = tl.exp2(-tl.abs(x) * LOG2E)
    # A least-squares fit of log(1 + e) / e on [0, 1], good to 3e-7, at a third of the cost of a logarithm.
    tail = 0.17768453 + e * (-0.1078741 + e * (0.044156915 - e * 0.0085435639))
    fit = 1 + e * (-0.49997927 + e * (0.33279557 + e * (-0.24509302 + e * tail)))
    return tl.maximum(x, 0.0) + e * fit


@triton.jit
def _locate(
    A: tensor, rows: tensor, chunk: tensor, E: tl.constexpr, N: tl.constexpr, BLOCK: tl.constexpr, STATES: tl.constexpr
) -> tuple[tensor, ...]:
    """This program's path, first and last row, channels [1, BLOCK], states [STATES, 1], and A in base 2."""
    path, first = tl.program_id(2).to(tl.int64), tl.program_id(0).to(tl.int64) * chunk
    # Hiding wider runs from the compiler makes it lay every tensor out alike, with the states inside the thread.
    e = tl.max_contiguous(tl.program_id(1) * BLOCK + tl.arange(0, BLOCK), BLOCK // 32)[None, :]
    n = tl.arange(0, STATES)[:, None]
    a = tl.load(A + (path * N + n) * E + e, (n < N) & (e < E), -1.0) * LOG2E
    return path, first, tl.minimum(first + chunk, rows) - 1, e, n, a


@triton.jit
def _slot(path: tensor) -> tensor:
    """This program's index among all paths' chunks."""
    return path * tl.num_programs(0) + tl.program_id(0)


@triton.jit
def _load_state(STATE: tensor, path: tensor, e: tensor, n: tensor, E: tl.constexpr, N: tl.constexpr) -> tensor:
    state = tl.zeros((n.shape[0], e.shape[1]), tl.float32)
    if STATE is not None:
        state = tl.load(STATE + (_slot(path) * N + n) * E + e, (n < N) & (e < E), 0.0)
    return state


@triton.jit
def _load_row(
    X: tensor,
    RAW: tensor,
    BC: tensor,
    POSITION: tensor,
    t: tensor,
    e: tensor,
    n: tensor,
    E: tl.constexpr,
    N: tl.constexpr,
) -> tuple[tensor, ...]:  # fmt: d
    """The row's input, raw delta, B, C and position id; unconverted, so that nothing waits."""
    x, raw = tl.load(X + t * E + e, e < E, 0.0), tl.load(RAW + t * E + e, e < E, 0.0)
    b, c = tl.load(BC + t * 2 * N + n, n < N, 0.0), tl.load(BC + t * 2 * N + N + n, n < N, 0.0)
    return x, raw, b, c, tl.load(POSITION + t)


@triton.jit(do_not_specialize=["rows", "chunk"])
def summarise(
    X: tensor,
    RAW: tensor,
    BC: tensor,
    A: tensor,
    BIAS: tensor,
    POSITION: tensor,
    SUMMARY: tensor,
    ELAPSED: tensor,
    rows: tensor,
    chunk: tensor,
    E: tl.constexpr,
    N: tl.constexpr,
    BLOCK: tl.constexpr,
    STATES: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:  # fmt: d
    """What a chunk alone hands on, and its summed deltas: the last state, or backwards, with X = dy, the adjoint."""
    path, first, last, e, n, a = _locate(A, rows, chunk, E, N, BLOCK, STATES)
    X, RAW, BC = X + path * rows * E, RAW + path * rows * E, BC + path * rows * 2 * N
    bias = tl.load(BIAS + path * E + e, e < E, 0.0)
    state, elapsed = tl.zeros((STATES, BLOCK), tl.float32), tl.zeros((1, BLOCK), tl.float32)
    SIGN: tl.constexpr = -1 if BACKWARD else 1
    start, done, final = last if BACKWARD else first, 0, last - first
    x1, raw1, b1, c1, position1 = _load_row(X, RAW, BC, POSITION, start, e, n, E, N)
    x2, raw2, b2, c2, position2 = _load_row(X, RAW, BC, POSITION, start + SIGN * tl.minimum(1, final), e, n, E, N)
    while done <= final:
        for _ in tl.static_range(2):
            x, delta = tl.where(done <= final, x1.to(tl.float32), 0.0), _softplus(raw1.to(tl.float32) + bias)
            b, c, span = b1, c1, tl.where(done <= final, tl.where(position1 != 0, delta, FORGET), 0.0)
            x1, raw1, b1, c1, position1 = x2, raw2, b2, c2, position2
            ahead = start + SIGN * tl.minimum(done + 2, final)
            x2, raw2, b2, c2, position2 = _load_row(X, RAW, BC, POSITION, ahead, e, n, E, N)
            state = tl.exp2(span * a) * (state + x * c) if BACKWARD else tl.exp2(span * a) * state + delta * x * b
            elapsed += span
            done += 1
    tl.store(SUMMARY + (_slot(path) * N + n) * E + e, state, (n < N) & (e < E))
    tl.store(ELAPSED + _slot(path) * E + e, elapsed, e < E)


@triton.jit
def _compose(decay1: tensor, state1: tensor, decay2: tensor, state2: tensor) -> tuple[tensor, ...]:
    return decay1 * decay2, decay2 * state1 + state2


@triton.jit(do_not_specialize=["chunks"])
def carry(
    SUMMARY: tensor,
    ELAPSED: tensor,
    A: tensor,
    ENTRY: tensor,
    chunks: tensor,
    E: tl.constexpr,
    N: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:  # fmt: d
    """What each chunk gets from all chunks before it, or after it, from their summaries; GROUP chunks at a time."""
    path, element = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    member, live = tl.arange(0, GROUP)[:, None], element < N * E
    a = tl.load(A + path * N * E + element, live, -1.0) * LOG2E
    state, done = tl.zeros((1, BLOCK), tl.float32), 0
    while done < chunks:
        turn = done + member
        slot = path * chunks + (chunks - 1 - turn if BACKWARD else turn)
        source, has_source = slot + 1 if BACKWARD else slot - 1, live & (turn > 0) & (turn < chunks)
        decay = tl.exp2(tl.load(ELAPSED + source * E + element % E, has_source, 0.0) * a)
        decay, entry = tl.associative_scan(
            (decay, tl.load(SUMMARY + source * N * E + element, has_source, 0.0)), 0, _compose
        )
        entry += decay * state
        tl.store(ENTRY + slot * N * E + element, entry, live & (turn < chunks))
        state = tl.sum(tl.where(member == GROUP - 1, entry, 0.0), 0, keep_dims=True)
        done += GROUP


@triton.jit(do_not_specialize=["rows", "chunk"])
def forward(
    U: tensor,
    RAW: tensor,
    BC: tensor,
    A: tensor,
    BIAS: tensor,
    POSITION: tensor,
    D: tensor,
    ENTRY: tensor,
    Y: tensor,
    rows: tensor,
    chunk: tensor,
    E: tl.constexpr,
    N: tl.constexpr,
    BLOCK: tl.constexpr,
    STATES: tl.constexpr,
) -> None:  # fmt: d
    path, t, last, e, n, a = _locate(A, rows, chunk, E, N, BLOCK, STATES)
    U, RAW, Y, BC = U + path * rows * E, RAW + path * rows * E, Y + path * rows * E, BC + path * rows * 2 * N
    d, bias = tl.load(D + path * E + e, e < E, 0.0), tl.load(BIAS + path * E + e, e < E, 0.0)
    state = _load_state(ENTRY, path, e, n, E, N)
    u1, raw1, b1, c1, position1 = _load_row(U, RAW, BC, POSITION, t, e, n, E, N)
    u2, raw2, b2, c2, position2 = _load_row(U, RAW, BC, POSITION, tl.minimum(t + 1, last), e, n, E, N)
    while t <= last:
        for _ in tl.static_range(2):
            u, delta, b, c, continues = u1.to(tl.float32), _softplus(raw1.to(tl.float32) + bias), b1, c1, position1 != 0
            u1, raw1, b1, c1, position1 = u2, raw2, b2, c2, position2
            u2, raw2, b2, c2, position2 = _load_row(U, RAW, BC, POSITION, tl.minimum(t + 2, last), e, n, E, N)
            state = tl.exp2(tl.where(continues, delta, FORGET) * a) * state + delta * u * b
            tl.store(Y + t * E + e, tl.sum(state * c, 0, keep_dims=True) + d * u, (e < E) & (t <= last))
            t += 1


@triton.jit
def _fold(x: tensor, BIT: tl.constexpr) -> tensor:
    """[R, 32] to [R / 2, 32]: lanes BIT apart add up each pair of rows, the lower lane keeping the even one."""
    HALF: tl.constexpr = x.shape[0] // 2
    even, odd = tl.split(tl.permute(tl.reshape(x, (HALF, 2, 32)), (0, 2, 1)))
    is_upper = (tl.arange(0, 32)[None, :] & BIT) != 0
    sent = tl.reshape(tl.where(is_upper, even, odd), (HALF, 16 // BIT, 2, BIT))
    both = tl.reshape(tl.broadcast_to(tl.sum(sent, 2, keep_dims=True), (HALF, 16 // BIT, 2, BIT)), (HALF, 32))
    return both + tl.where(is_upper, -1.0, 1.0) * (even - odd)


@triton.jit
def _store_channel_sums(SUMS: tensor, x: tensor, n: tensor, N: tl.constexpr) -> None:
    """Sum `x` [STATES, BLOCK] over the channels. For 16 states, folding takes 16 shuffles rather than 80."""
    if N == 16:
        lanes = tl.sum(tl.reshape(x, (16, 32, x.shape[1] // 32)), 2)
        lanes = _fold(_fold(_fold(_fold(lanes, 2), 4), 8), 16)
        tl.store(SUMS + tl.arange(0, 16), tl.sum(tl.reshape(lanes, (16, 2)), 1))
    else:
        tl.store(SUMS + n, tl.sum(x, 1, keep_dims=True), n < N)


@triton.jit(do_not_specialize=["rows", "chunk"])
def backward(
    U: tensor,
    RAW: tensor,
    BC: tensor,
    A: tensor,
    BIAS: tensor,
    POSITION: tensor,
    D: tensor,
    ENTRY: tensor,
    LATER: tensor,
    DY: tensor,
    OUTFLOW: tensor,
    DU: tensor,
    DRAW: tensor,
    DBC: tensor,
    DWEIGHTS: tensor,
    rows: tensor,
    chunk: tensor,
    E: tl.constexpr,
    N: tl.constexpr,
    BLOCK: tl.constexpr,
    STATES: tl.constexpr,
) -> None:  # fmt: d
    """One sweep up, which recomputes the states, and one down, which runs their adjoint. No state is stored.

    The gradient of row t's exponent, delta * A, is the sum over rows s >= t of what is read of the state kept from
    before s (outflow), minus what later rows read of what s wrote. The sum restarts exactly in each chunk, and leaves
    out what a row reads of its own input, so little cancels. Weighting the terms by the deltas elapsed gives dA.
    """
    path, first, last, e, n, a = _locate(A, rows, chunk, E, N, BLOCK, STATES)
    base = path * rows * E
    U, RAW, DY, OUTFLOW, DU, DRAW = U + base, RAW + base, DY + base, OUTFLOW + base, DU + base, DRAW + base
    BC += path * rows * 2 * N
    DBC += (tl.program_id(1) * tl.num_programs(2) + path) * rows * 2 * N
    d, bias = tl.load(D + path * E + e, e < E, 0.0), tl.load(BIAS + path * E + e, e < E, 0.0)

    state, da = _load_state(ENTRY, path, e, n, E, N), tl.zeros((STATES, BLOCK), tl.float32)
    elapsed = tl.zeros((1, BLOCK), tl.float32)
    t = first
    u1, raw1, b1, c1, position1 = _load_row(U, RAW, BC, POSITION, t, e, n, E, N)
    dy1 = tl.load(DY + t * E + e, e < E, 0.0)
    while t <= last:
        u, dy, delta = u1.to(tl.float32), dy1.to(tl.float32), _softplus(raw1.to(tl.float32) + bias)
        b, c, continues, ahead = b1, c1, position1 != 0, tl.minimum(t + 1, last)
        u1, raw1, b1, c1, position1 = _load_row(U, RAW, BC, POSITION, ahead, e, n, E, N)
        dy1 = tl.load(DY + ahead * E + e, e < E, 0.0)
        elapsed += delta
        kept = tl.exp2(tl.where(continues, delta, FORGET) * a) * state
        state = delta * u * b + kept
        read = kept * c
        da += read * (dy * elapsed)
        tl.store(OUTFLOW + t * E + e, tl.sum(read * a, 0, keep_dims=True) * dy, e < E)
        _store_channel_sums(DBC + t * 2 * N + N, state * dy, n, N)
        t += 1
    tl.debug_barrier()

    adjoint = _load_state(LATER, path, e, n, E, N)
    da += adjoint * state * elapsed
    dexponent = tl.sum(adjoint * state * a, 0, keep_dims=True)
    dd, dbias = tl.zeros((1, BLOCK), tl.float32), tl.zeros((1, BLOCK), tl.float32)
    t = last
    u1, raw1, b1, c1, position1 = _load_row(U, RAW, BC, POSITION, t, e, n, E, N)
    dy1, outflow1 = tl.load(DY + t * E + e, e < E, 0.0), tl.load(OUTFLOW + t * E + e, e < E, 0.0)
    while t >= first:
        u, dy, x, outflow = u1.to(tl.float32), dy1.to(tl.float32), raw1.to(tl.float32) + bias, outflow1
        b, c, continues, ahead = b1, c1, position1 != 0, tl.maximum(t - 1, first)
        u1, raw1, b1, c1, position1 = _load_row(U, RAW, BC, POSITION, ahead, e, n, E, N)
        dy1, outflow1 = tl.load(DY + ahead * E + e, e < E, 0.0), tl.load(OUTFLOW + ahead * E + e, e < E, 0.0)
        delta = _softplus(x)
        drive = delta * u
        written = adjoint * b
        da -= written * (drive * elapsed)
        dexponent = tl.where(continues, dexponent + outflow - tl.sum(written * a, 0, keep_dims=True) * drive, 0.0)
        adjoint += dy * c
        ddrive = tl.sum(adjoint * b, 0, keep_dims=True)
        draw = (dexponent * (1 / LOG2E) + ddrive * u) / (1 + tl.exp2(-x * LOG2E))
        tl.store(DU + t * E + e, ddrive * delta + dy * d, e < E)
        tl.store(DRAW + t * E + e, draw, e < E)
        _store_channel_sums(DBC + t * 2 * N, adjoint * drive, n, N)
        adjoint *= tl.exp2(tl.where(continues, delta, FORGET) * a)
        dd += dy * u
        dbias += draw
        elapsed -= delta
        t -= 1
    DWEIGHTS += _slot(path) * (N + 2) * E
    tl.store(DWEIGHTS + n * E + e, da, (n < N) & (e < E))
    tl.store(DWEIGHTS + N * E + e, dd, e < E)
    tl.store(DWEIGHTS + (N + 1) * E + e, dbias, e < E)
