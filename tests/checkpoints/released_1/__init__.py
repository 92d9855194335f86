"""What funcopt 0.1.0, with checkpoint format 1, pickled and saved, and how its runs went on.

`saved.tar.xz` is the record of a release, so a test that fails on it is never a reason to write it
again. `write.py` wrote it, `program.py` is the user's side of it, and ../test_released.py reads it.
"""
