"""Tables and files into the padded lists that losses and metrics take."""

from difrank.data._lists import Batch, Lists

__all__ = ["Batch", "Lists"]
