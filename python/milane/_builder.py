"""The builder, joined from its families of operators."""

from milane._elementwise import Elementwise
from milane._images import Images
from milane._layers import Layers
from milane._movement import Movement
from milane._reductions import Reductions


class GraphBuilder(Elementwise, Reductions, Movement, Images, Layers):
    """WebNN's `MLGraphBuilder`, in snake_case.

    Each call is checked at once, and raises `TypeError` with the operator, its `label` and the
    shapes.
    """
