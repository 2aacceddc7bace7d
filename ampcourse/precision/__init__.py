"""One policy, one model wrapper and one optimizer wrapper, and the interfaces on top of them."""
