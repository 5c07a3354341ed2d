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


def explain(model, pixels, copies):
    """The top class and both maps, from one backward pass over the photo and noisy copies of it."""
    features = model.nodes(op="GlobalAveragePool")[-1].inputs[0]

    def logits(pixels, nudges):
        inputs = {"pixel_values": ((pixels - MEAN) / DEVIATION).transpose(0, 3, 1, 2)}
        return model.tap(inputs, read=[features], patch={features: lambda maps, seen: maps + nudges})

    noise = 0.05 * jax.random.normal(jax.random.key(0), (copies, *pixels.shape))
    photos, nudges = pixels + noise.at[0].set(0), jnp.zeros((copies, 2048, 1, 1))
    scores, pull_back, seen = jax.vjp(logits, photos, nudges, has_aux=True)
    label = scores[0].argmax()
    by_pixel, by_map = pull_back(jnp.zeros_like(scores).at[:, label].set(1))
    # Grad-CAM weights each of the last feature maps by how much the class's score rises with it.
    grad_cam = jax.nn.relu((by_map[0] * seen[features][0]).sum(0))
    return label, jnp.abs(by_pixel).mean((0, 3)), grad_cam


def glowing(heat, blur=0):
    grey = Image.fromarray(np.uint8(255 * np.clip(heat / np.percentile(heat, 99), 0, 1)))
    grey = grey.resize((224, 224), Image.Resampling.BICUBIC).filter(ImageFilter.GaussianBlur(blur))
    return ImageOps.colorize(grey, "black", "yellow", mid="red")


def main(source: str | None = None, target: str = "saliency.png", copies: int = 8) -> str:
    photo = ImageOps.exif_transpose(Image.open(source)) if source else samples.traffic_light()
    photo = ImageOps.fit(photo.convert("RGB"), (224, 224))
    model = onnx2jax.compile(hub_models.resnet50())
    label, heat, regions = jax.jit(explain, static_argnums=2)(model, np.float32(photo) / 255, copies)

    picture = Image.new("RGB", (3 * 224, 224))
    for place, panel in enumerate([photo, glowing(heat, blur=2), Image.blend(photo, glowing(regions), 0.75)]):
        picture.paste(panel, (224 * place, 0))
    picture.save(target)

    name = hub_models.config(hub_models.RESNET)["id2label"][str(label)]
    print(f"{name}: the photo, its saliency map and its Grad-CAM are in {target}")
    return name


if __name__ == "__main__":
    main(*sys.argv[1:3])
