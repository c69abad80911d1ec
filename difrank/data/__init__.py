"""Tables and files into the padded lists that losses and metrics take."""

from difrank.data._letor import Letor, read_letor
from difrank.data._lists import Batch, Lists

__all__ = ["Batch", "Letor", "Lists", "read_letor"]
