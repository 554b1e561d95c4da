"""Gymnasium's spaces as plain data, so that a stored policy can read observations with no environment."""

from qtorch.spaces.actions import Actions as Actions
from qtorch.spaces.observations import Observations as Observations
