"""The selector: a Plackett-Luce policy over the items of each list."""
