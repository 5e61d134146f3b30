"""A loss for each sample, without code of the user's.

`graph.py` finds each element's loss in autograd's graph, `glimpse.py` keeps what is needed of each batch, `matching.py`
finds the elements' samples by their targets, `trust.py` says when that is no chance, and `taker.py` puts those
together for one loader.
"""
