"""Each inference method as one object that can train, conclude and grow."""

from occamgp.auto.methods.base import Conclusion, Method, Settings
from occamgp.auto.methods.exact import Exact
from occamgp.auto.methods.inducing import Inducing
from occamgp.auto.methods.local import Local
from occamgp.auto.methods.neighbours import Neighbours

__all__ = ["Conclusion", "Exact", "Inducing", "Local", "Method", "Neighbours", "Settings"]
