from tests.ops.drawn import seeded


@seeded
def test_losses_with_weights_and_an_ignored_class(draw):
    x = draw.tensor([4, 3, *draw.shape(0, 2, empty=0)])
    labels, ignored = draw.between(0, 3, [4, *x.shape[2:]]), draw.one_of(None, 1, -100)
    labels[0], labels[1] = ignored or 0, 2
    weights = [draw.between(0.1, 2, [3], "float32")] * draw.flag()
    kind, outputs = draw.one_of(("NegativeLogLikelihoodLoss", 1), ("SoftmaxCrossEntropyLoss", 2))
    reduction = draw.one_of(None, "none", "sum")
    draw.agrees(
        kind, x, labels, *weights, ignore_index=ignored, reduction=reduction, outputs=outputs, opset=13
    )
