"""Paged placement: the parts of a Pool. kvcache/pool.py is what users see of them."""
