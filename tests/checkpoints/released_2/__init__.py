"""What funcopt at 06bb6c1, with checkpoint format 2, pickled and saved, and how its runs went on.

It has every kind of case that ../released_1 has, and those of `program.py` here. As there, a test
that fails on `saved.tar.xz` is never a reason to write it again.
"""
