"""Shows where ResNet-50 looks, as a saliency map and by Grad-CAM, and saves both as a picture.

python examples/saliency.py photo.jpg saliency.png
"""

import sys

import hub_models
import jax
import jax.numpy as jnp
import numpy as np
import samples
from PIL import Image, ImageFilter, ImageOps

import onnx2jax

MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def normalised(pixels):
    return ((pixels - MEAN) / DEVIATION).transpose(0, 3, 1, 2)


def saliency(model, pixels, copies):
    """The top class, and the size of its gradient at each pixel, averaged over noisy copies."""
    noise = 0.05 * jax.random.normal(jax.random.key(0), (copies, *pixels.shape))
    scores, pull_back = jax.vjp(lambda pixels: model(normalised(pixels)), pixels + noise.at[0].set(0))
    label = scores[0].argmax()
    (gradients,) = pull_back(jnp.zeros_like(scores).at[:, label].set(1))
    return label, jnp.abs(gradients).mean((0, 3))


def grad_cam(model, pixels, label):
    """The last feature maps, each weighted by how much the class's score rises with it."""
    name, inputs = (
        model.nodes(op="GlobalAveragePool")[-1].inputs[0],
        {"pixel_values": normalised(pixels[None])},
    )

    def score(nudges):
        scores, seen = model.tap(inputs, read=[name], patch={name: lambda x, _: x + nudges[:, None, None]})
        return scores[0, label], seen[name][0]

    weights, maps = jax.grad(score, has_aux=True)(jnp.zeros(2048))
    return jax.nn.relu(jnp.tensordot(weights, maps, 1))


def glowing(heat, blur=0):
    grey = Image.fromarray(np.uint8(255 * np.clip(heat / np.percentile(heat, 99), 0, 1)))
    grey = grey.resize((224, 224), Image.Resampling.BICUBIC).filter(ImageFilter.GaussianBlur(blur))
    return ImageOps.colorize(grey, "black", "yellow", mid="red")


def main(source: str | None = None, target: str = "saliency.png", copies: int = 8) -> str:
    photo = ImageOps.exif_transpose(Image.open(source)) if source else samples.traffic_light()
    photo = ImageOps.fit(photo.convert("RGB"), (224, 224))
    model = onnx2jax.compile(hub_models.resnet50())
    pixels = np.float32(photo) / 255
    label, heat = jax.jit(saliency, static_argnums=2)(model, pixels, copies)
    regions = jax.jit(grad_cam)(model, pixels, label)

    picture = Image.new("RGB", (3 * 224, 224))
    for place, panel in enumerate([photo, glowing(heat, blur=2), Image.blend(photo, glowing(regions), 0.75)]):
        picture.paste(panel, (224 * place, 0))
    picture.save(target)

    name = hub_models.config(hub_models.RESNET)["id2label"][str(label)]
    print(f"{name}: the photo, its saliency map and its Grad-CAM are in {target}")
    return name


if __name__ == "__main__":
    main(*sys.argv[1:3])
