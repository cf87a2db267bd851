"""
Invariances: which augmentation suits these images?
===================================================

Data augmentation is usually tuned by trial and error on a validation set. Here the evidence chooses
it from the training images alone. We turn handwritten digits by up to 60 degrees, as a careless
scanner might, and do not tell the model.
"""

import matplotlib.pyplot as plt
import numpy as np
import torch
from scipy.ndimage import rotate, zoom
from sklearn.datasets import load_digits

from occamgp import InvariantGPClassifier

digits, generator = load_digits(), np.random.default_rng(0)
larger = np.pad(zoom(digits.images, (1, 2, 2), order=1), [(0, 0), (3, 3), (3, 3)])
images = np.stack([rotate(x, generator.uniform(-60, 60), reshape=False, order=1) for x in larger])
X, y, X_new, y_new = images[:300], digits.target[:300], images[300:], digits.target[300:]

# %%
# Learn the ranges
# ----------------
# Images are an array (N, H, W), or (N, H, W, C) in colour. The default, ``"affine"``, tries
# rotation, shift, scale and shear.

gp = InvariantGPClassifier().fit(X, y)
print(gp.summary())

plain = InvariantGPClassifier(transforms=None).fit(X, y)
print(f"\nOn new images it gets {gp.score(X_new, y_new):.1%} right.")
print(f"Without invariances it gets {plain.score(X_new, y_new):.1%}.")

# %%
# It has found that rotation is what matters. A range says how far the labels allow an image to be
# changed, so it can be wider than the turns that we made.
#
# Use them as an augmentation
# ---------------------------
# ``augmenter()`` is a PyTorch module, which you can put in front of any network. Each row below is
# one training image, and then seven random copies of it.

torch.manual_seed(0)
augment, batch = gp.augmenter(), torch.tensor(X[:4, None])
columns = [batch, *(augment(batch) for _ in range(7))]

_, ax = plt.subplots(figsize=(6.4, 3.3), layout="constrained")
ax.imshow(torch.cat(columns, dim=3).flatten(end_dim=2), cmap="gray_r")
ax.set_axis_off()

# %%
# For a folder of images, ``occamgp invariances folder/`` does the same. See
# :doc:`Invariances </invariances>`.
