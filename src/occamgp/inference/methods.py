"""The methods that a user can name. The options and the conformance tests all go by this."""

from occamgp.inference.base import Inference
from occamgp.inference.exact import Exact
from occamgp.inference.inducing import CGLB, SGPR
from occamgp.inference.inverse_free import InverseFree
from occamgp.inference.state_space import StateSpace
from occamgp.inference.svgp import SVGP
from occamgp.inference.variational import Variational
from occamgp.inference.vecchia import Vecchia

AUTO = "auto"
METHODS: dict[str, type[Inference]] = {
    kind.name: kind for kind in (Exact, SGPR, CGLB, Vecchia, StateSpace, SVGP, InverseFree)
}
EXACT = Exact.name, StateSpace.name


def is_variational(name: str) -> bool:
    return name in METHODS and issubclass(METHODS[name], Variational)
