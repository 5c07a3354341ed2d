"""One of two processes that train a model together. Arguments: coordinator's address, folder, rank."""

import json
import sys
from pathlib import Path

import jax
from jax.experimental import multihost_utils

import onnx2jax
from tests.networks import conv_net
from tests.support import normal

IMAGES = normal(4, 2, 6, 6)


def train(model, images):
    @jax.jit
    def step(model, images):
        gradient = jax.grad(lambda model: (model(images) ** 2).mean())(model)
        return jax.tree.map(lambda weight, slope: weight - 0.05 * slope, model, gradient)

    return step(step(model, images), images)


def main(address, folder, rank):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 1)
    jax.distributed.initialize(address, num_processes=2, process_id=rank, coordinator_bind_address=address)
    mesh = jax.make_mesh((2,), ("data",))
    whole, split = (jax.NamedSharding(mesh, spec) for spec in (jax.P(), jax.P("data")))

    model = jax.device_put(jax.device_get(onnx2jax.compile(conv_net())), whole)
    images = jax.make_array_from_process_local_data(split, IMAGES[2 * rank : 2 * rank + 2])
    with jax.set_mesh(mesh):
        model = train(model, images)

    model, report = jax.device_put(model, split), {}
    try:
        model.save(folder / f"{rank}.onnx")
    except onnx2jax.InvalidInput as error:
        report["split save"] = str(error)
    multihost_utils.process_allgather(model, tiled=True).save(folder / f"{rank}.onnx")
    (folder / f"{rank}.json").write_text(json.dumps(report))
    jax.distributed.shutdown()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
