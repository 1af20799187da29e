"""The FlashEvolve paper's eight tasks, and its comparison. README.md explains them."""
