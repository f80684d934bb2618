"""One file for each node. They import the core when they run, so a host that lacks a seam can still list them."""
