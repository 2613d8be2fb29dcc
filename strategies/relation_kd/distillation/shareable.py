"""Selects the training windows whose statistics may leave a site."""

import torch

from tasks.data.windows import MIN_DISTINCT_WINDOWS
from tasks.models.tensors import Windows
from tasks.training.site_data import SiteData


def select_shareable_windows(site: SiteData) -> Windows:
    """Returns the training windows whose statistics may leave the site, with the other sensors masked."""
    windows = site.training
    allowed = torch.from_numpy(site.distinct_windows >= MIN_DISTINCT_WINDOWS).to(site.device)[windows.labels]
    if bool((allowed | ~windows.present).all()):
        return windows
    windows = windows.mask_sensors(allowed)
    return windows[windows.present.any(1)]
