"""`make bench`: every feature, through each interface, on a small and a large input, beside its best peer.

`catalog` lists the features, and `contenders` starts the programs that answer them. `contest` has those take
turns, and `table` prints the rows. `loading`, `quantizing` and `gaps` time what is not a request.
"""
