"""Each method's loss: `loss(network, target, batch, anchors, keys, recipe)`, on one device's rows.

It returns sums, `loss` among them, and `weight`, which divides them once the devices and batches are added up.
"""

from jspec.training.losses import dflash, dspark, eagle, kforcing, lm, vanilla

LOSSES = {
    "eagle1": eagle.eagle1_loss,
    "eagle3": eagle.eagle3_loss,
    "dflash": dflash.loss,
    "dspark": dspark.loss,
    "vanilla": vanilla.loss,
    "kforcing": kforcing.loss,
    "lm": lm.loss,
}
