"""Figures that belong to no pyplot window: call `savefig`, or let a notebook show them."""

from keras_adv.plots.charts import curves, history
from keras_adv.plots.images import comparison, epsilon_grid, gradient_sign, visibility

__all__ = ["comparison", "curves", "epsilon_grid", "gradient_sign", "history", "visibility"]
