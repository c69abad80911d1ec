"""What every layer shares: input checks, masks, reductions, ranks and compilation."""
