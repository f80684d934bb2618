"""One file for each node. Each imports the core when it runs, so an incompatible ComfyUI can still list them."""
