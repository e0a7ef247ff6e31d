"""What the sheath's tests on the CPU and on a GPU share."""

import numpy as np

from slowcase_kernels.plasma import reference
from slowcase_kernels.plasma.model import REPORT_EVERY, Plasma

EARLY_DPHI = [1.38, 4.19, 5.93, 5.05, 4.04]
LATE_DPHI = [6.85, 5.77, 5.41, 5.40]


def measured_frequency(simulation):
    """Ring a cold plasma, and return its frequency in radians a second.

    Samples of a cosine obey a[n - 1] + a[n + 1] = 2 cos(w t) a[n].
    """
    plasma = Plasma(particles=20_000, electron_temperature=0, ion_temperature=0)
    particles = reference.load(plasma)
    particles[1, 1] = 1e-2 * np.sin(2 * np.pi * particles[1, 0] / plasma.cells)
    mode = simulation(plasma, particles).run(250) @ np.cos(np.linspace(0, 2 * np.pi, plasma.cells + 1))
    cosine = (mode[:-2] + mode[2:]) @ mode[1:-1] / (2 * mode[1:-1] @ mode[1:-1])
    return np.arccos(cosine) / (REPORT_EVERY * plasma.dt)
