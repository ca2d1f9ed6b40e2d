import numpyro
import numpyro.distributions as dist
import optax
import pytest
from numpyro.contrib.module import eqx_module
from numpyro.infer import SVI, Trace_ELBO

import objmod as om
from tests.foreign_parents import child, run_recipe
from tests.models import assert_same, key, unchanged
from tests.nn.helpers import normal

X = normal(4, 2)


@pytest.mark.full_run
def test_the_manuals_recipe_fits_the_parameters_alone():
    net, ours, y = child(), child().eval(), normal(4, 2, seed=1)
    names = {"numpyro": numpyro, "dist": dist, "SVI": SVI, "Trace_ELBO": Trace_ELBO}
    run_recipe("NumPyro", om=om, optax=optax, net=net, key=key(), x=X, y=y, **names)
    optimizer = om.Optimizer(ours, optax.adam(0.1))
    gradient = om.filter_grad(lambda net: ((net(X) - y) ** 2).sum() / (2 * 0.1**2))
    om.filter_fori_loop(0, 100, lambda *_: optimizer.update(ours, gradient(ours)), None)
    assert_same(net, ours)


@pytest.mark.full_run
def test_eqx_module_trains_frozen_weights_and_statistics():
    net = child().eval()

    def model():
        numpyro.sample("y", dist.Normal(eqx_module("net", net)(X)), obs=X)

    svi = SVI(model, lambda: None, optax.adam(0.1), Trace_ELBO())
    with unchanged(net):
        fitted = svi.run(key(), 1, progress_bar=False).params["net$params"]
    assert (fitted[0].weight != net[0].weight).all()
    assert (fitted[1].running_mean != net[1].running_mean).all()
