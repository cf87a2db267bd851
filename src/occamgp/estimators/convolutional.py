"""Convolutional Gaussian processes for images, with scikit-learn's interface."""

import math
from functools import partial
from typing import Any, Self

import numpy as np
import torch

from occamgp import checks
from occamgp.deep.architectures import Architecture
from occamgp.deep.base import whole
from occamgp.deep.convolutional import KINDS, TICK
from occamgp.deep.stack import TOLERANCE
from occamgp.errors import InputError, warn
from occamgp.estimators import options
from occamgp.estimators.deep_base import DeepBase, inducing_count
from occamgp.estimators.predicting import Classifying
from occamgp.fitted.deep_model import DeepImageModel
from occamgp.invariance.inputs import Form, as_array
from occamgp.tables.labels import as_labels
from occamgp.tables.layout import missing_target_notices


class ConvGPClassifier(Classifying[DeepImageModel], DeepBase[DeepImageModel]):
    """A GP of an image's patches, averaged over the image.

    Args:
        layers: How many, or "auto". Each but the last turns its images into ten smaller maps.
        kernel: "equal" weights for the patches, "weighted" for learned ones, or "tick", in which
            a patch's meaning also varies slowly with its place.
        patch_size, stride: The last layer's, in pixels. A patch as large as the image gives the
            plain squared exponential. "auto" is the shortest stride that leaves 900 patches.
        inducing_points: The last layer's inducing patches.

    The other options and the attributes are those of `DeepGPClassifier`.
    """

    _takes_gaps = False

    def __init__(
        self,
        *,
        layers: int | str = 1,
        kernel: str = TICK,
        patch_size: int = 5,
        stride: int | str = "auto",
        inducing_points: int = 384,
        steps: int | str = "auto",
        tolerance: float = TOLERANCE,
        time_limit: float | None = None,
        device: str | torch.device = "auto",
        random_state: int | np.random.RandomState | None = 0,
        verbose: bool | str = "auto",
    ) -> None:
        self.layers = layers
        self.kernel = kernel
        self.patch_size = patch_size
        self.stride = stride
        self.inducing_points = inducing_points
        self.steps = steps
        self.tolerance = tolerance
        self.time_limit = time_limit
        self.device = device
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: Any, y: Any) -> Self:
        """Fit to images (N, H, W) or (N, H, W, C) and labels (N,) of any kind.

        Ctrl-C leaves the estimator fitted with the state that was reached, and is raised again.
        """
        device, array = options.device_for(self.device, X), as_array(X)
        if (form := Form.of(array)).is_flat:
            raise InputError(
                f"X has shape {array.shape}, but a convolution needs images; reshape it to "
                "(N, H, W) or (N, H, W, C), or use DeepGPClassifier for a table."
            )
        labels, images = as_labels(y, len(array)), form.planes(array)
        if not (present := ~np.isnan(labels.codes)).all():
            images = images[torch.from_numpy(present)]
        automatic = isinstance(self.stride, str) and checks.one_of("stride", self.stride, ["auto"])
        # Any plain background is the median, and as 0 it costs the compiled loops nothing.
        background = float(images[:: 1 + len(images) // 256].median())
        architecture = Architecture(
            shape=tuple(images.shape[1:]),
            classes=len(labels.classes),
            layers=1,
            inducing_points=inducing_count(self.inducing_points, math.prod(images.shape)),
            kernel=checks.one_of("kernel", self.kernel, KINDS),
            patch_size=whole("patch_size", self.patch_size),
            stride=0 if automatic else whole("stride", self.stride),
            pixels=(background, form.spread or 1.0),
        )
        notices = missing_target_notices(labels.codes[:, None], [labels.name])
        model = partial(DeepImageModel, name=labels.name, rows=len(array), form=form)
        codes = labels.codes[present]
        return self._train(
            architecture,
            images.numpy(),
            images,
            codes,
            labels.classes,
            device,
            model,
            [],
            lambda: warn(*notices),
        )
