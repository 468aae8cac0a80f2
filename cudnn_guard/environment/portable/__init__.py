"""Code that `doctor` also runs in other environments, back to Python 3.6 and torch 1.x.

So these modules import only the standard library and each other, by relative imports; take torch as an argument;
quote the annotations that Python would evaluate; and return values that JSON can carry.
"""
