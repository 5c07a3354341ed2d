"""Shows which pixels ResNet-50's answer depends on, and saves that as a picture.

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


def saliency(model, pixels, copies):
    """The top class, and the size of its gradient at each pixel, averaged over noisy copies."""

    def logits(pixels):
        return model(((pixels - MEAN) / DEVIATION).transpose(0, 3, 1, 2))

    noise = 0.05 * jax.random.normal(jax.random.key(0), (copies, *pixels.shape))
    scores, pull_back = jax.vjp(logits, pixels + noise.at[0].set(0))
    label = scores[0].argmax()
    (gradients,) = pull_back(jnp.zeros_like(scores).at[:, label].set(1))
    return label, jnp.abs(gradients).mean((0, 3))


def main(source: str | None = None, target: str = "saliency.png", copies: int = 8) -> str:
    photo = ImageOps.exif_transpose(Image.open(source)) if source else samples.traffic_light()
    photo = ImageOps.fit(photo.convert("RGB"), (224, 224))
    model = onnx2jax.compile(hub_models.resnet50())
    label, heat = jax.jit(saliency, static_argnums=2)(model, np.float32(photo) / 255, copies)

    heat = np.clip(heat / np.percentile(heat, 99), 0, 1)
    glow = Image.fromarray(np.uint8(255 * heat)).filter(ImageFilter.GaussianBlur(2))
    picture = Image.new("RGB", (448, 224))
    picture.paste(photo)
    picture.paste(ImageOps.colorize(glow, "black", "yellow", mid="red"), (224, 0))
    picture.save(target)

    name = hub_models.config(hub_models.RESNET)["id2label"][str(label)]
    print(f"{name}: the photo and its saliency map are in {target}")
    return name


if __name__ == "__main__":
    main(*sys.argv[1:3])
