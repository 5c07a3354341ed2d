"""Serves several speakers with one compiled step. They start, pause and end at different times.

python examples/stream_server.py
"""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
import soundfile
from stream_vocoder import AUDIO, LATENT, PHONEMES, latent_frames, voice

import onnx2jax


@dataclass
class Client:
    """`chunks` gives a chunk for each tick, or None while there is none. The last is short, or empty."""

    chunks: Iterator[np.ndarray | None]
    frames: int = 0
    flushes_left: int | None = None
    outputs: list[np.ndarray] = field(default_factory=list)


def serve(
    stream: onnx2jax.Stream, arrivals: dict[int, Client], rows: int
) -> Iterator[tuple[int, np.ndarray]]:
    """Gives the tick at which each client came and its whole output, as it ends. Time is the last axis."""
    (taken,), ((name, given),) = stream.inputs.values(), stream.outputs.items()
    fresh = stream.init()
    states = jax.tree.map(lambda x: jnp.stack([x] * rows), fresh)

    @jax.jit
    @functools.partial(jax.vmap, in_axes=(None, 0, 0, 0, 0, 0))
    def step(stream, state, chunk, valid, active, restart):
        state = jax.tree.map(lambda new, old: jnp.where(restart, new, old), fresh, state)
        return stream.step(state, chunk, valid, active)

    waiting, seated = sorted(arrivals), {}
    for tick in itertools.count():
        if not waiting and not seated:
            return
        chunks, valid = np.zeros((rows, *taken.shape), taken.dtype), np.zeros(rows, np.int32)
        active, restart = np.zeros(rows, bool), np.zeros(rows, bool)
        for row in range(rows):
            if row not in seated and waiting and waiting[0] <= tick:
                seated[row], restart[row] = waiting.pop(0), True
        for row, arrival in seated.items():
            client = arrivals[arrival]
            if client.flushes_left is not None:
                active[row], client.flushes_left = True, client.flushes_left - 1
            elif (chunk := next(client.chunks)) is not None:
                active[row], valid[row] = True, chunk.shape[-1]
                chunks[row, ..., : valid[row]] = chunk
                client.frames += chunk.shape[-1]
                client.flushes_left = stream.flush_steps if valid[row] < taken.size else None

        states, ys = step(stream, states, chunks, valid, active, restart)

        for row in np.flatnonzero(active):
            client = arrivals[seated[row]]
            client.outputs.append(np.asarray(ys)[row])
            if client.flushes_left == 0:
                end = given.delay + stream.output_lengths(client.frames)[name]
                yield seated.pop(row), np.concatenate(client.outputs, -1)[..., given.delay : end]


def halting(x: np.ndarray, size: int, pause_every: int) -> Client:
    """A client whose input now and then comes late."""

    def chunks() -> Iterator[np.ndarray | None]:
        for index, at in enumerate(range(0, x.shape[-1] + 1, size), 1):
            if index % pause_every == 0:
                yield None
            yield x[..., at : at + size]

    return Client(chunks())


def main(size: int = 16) -> None:
    path, symbols, rate = voice()
    latent = latent_frames(path, symbols, PHONEMES)
    vocoder = onnx2jax.compile(path, inputs=[LATENT], outputs=[AUDIO])
    stream = onnx2jax.pulsify(vocoder, axis={LATENT: 2}, size=size)
    parts = zip((0, 2, 3), np.array_split(latent, 3, -1), strict=True)
    arrivals = {tick: halting(part, size, pause_every=3 + tick) for tick, part in parts}
    for tick, audio in serve(stream, arrivals, rows=2):
        soundfile.write(f"speaker_{tick}.wav", audio.ravel(), rate)
        print(f"the speaker who came at tick {tick} is done: speaker_{tick}.wav")


if __name__ == "__main__":
    main()
